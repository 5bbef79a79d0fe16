// A NumPy memory handler for large results. Fresh pages cost more than most kernels do, and malloc hands
// large blocks back to the system, so a few freed blocks are kept for the next result. They are aligned as
// well.
#include "dispatch/results.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>
#include <stdlib.h>

#include "native/system.h"

enum { KEPT_BLOCKS = 16, KEPT_BYTES = 64 << 20, PAGE = 4096, HUGE_PAGES_FROM = 4 << 20 };

typedef struct {
    size_t capacity;
    _Alignas(CACHE_LINE) char data[];
} block;

// Oldest first. NumPy holds the GIL when it allocates and frees.
static block *kept[KEPT_BLOCKS];
static size_t kept_count, kept_bytes;
static PyObject *handler_capsule;

static block *block_of(void *data) { return (block *)((char *)data - offsetof(block, data)); }

static block *take(size_t at) {
    block *taken = kept[at];
    memmove(&kept[at], &kept[at + 1], (--kept_count - at) * sizeof *kept);
    kept_bytes -= taken->capacity;
    return taken;
}

static void *new_block(size_t bytes) {
    block *fresh = bytes > PTRDIFF_MAX - PAGE ? NULL : fc_allocate_aligned(CACHE_LINE, sizeof *fresh + bytes);
    if (!fresh) return NULL;
    fresh->capacity = bytes;
    if (bytes >= HUGE_PAGES_FROM) fc_prefer_huge_pages((char *)fresh + -(uintptr_t)fresh % PAGE, bytes - PAGE);
    return fresh->data;
}

static void *allocate(void *context, size_t bytes) {
    for (size_t at = kept_count; at-- > 0;)
        if (kept[at]->capacity >= bytes && kept[at]->capacity - bytes <= bytes / 4) return take(at)->data;
    void *data = new_block(bytes);
    if (data) return data;
    while (kept_count) fc_free_aligned(take(0));
    return new_block(bytes);
}

static void release(void *context, void *data, size_t bytes) {
    if (!data) return;
    block *freed = block_of(data);
    if (freed->capacity > KEPT_BYTES) {
        fc_free_aligned(freed);
        return;
    }
    while (kept_count == KEPT_BLOCKS || kept_bytes + freed->capacity > KEPT_BYTES) fc_free_aligned(take(0));
    kept[kept_count++] = freed;
    kept_bytes += freed->capacity;
}

static void *allocate_zeros(void *context, size_t count, size_t size) {
    size_t bytes;
    void *data = __builtin_mul_overflow(count, size, &bytes) ? NULL : allocate(context, bytes);
    return data ? memset(data, 0, bytes) : NULL;
}

// NumPy may resize without the GIL, so this leaves the kept blocks alone.
static void *resize(void *context, void *data, size_t bytes) {
    void *moved = new_block(bytes);
    if (moved && data) {
        memcpy(moved, data, bytes < block_of(data)->capacity ? bytes : block_of(data)->capacity);
        fc_free_aligned(block_of(data));
    }
    return moved;
}

static PyDataMem_Handler handler = {"fuelcpu", 1, {NULL, allocate, allocate_zeros, resize, release}};

PyObject *fc_recycled_empty(PyObject *module, PyObject *arguments) {
    static PyObject *empty;
    if (!empty) {
        PyObject *numpy = PyArray_ImportNumPyAPI() ? NULL : PyImport_ImportModule("numpy");
        if (!numpy || !(handler_capsule = PyCapsule_New(&handler, "mem_handler", NULL))) return NULL;
        if (!(empty = PyObject_GetAttrString(numpy, "empty"))) return NULL;
    }
    PyObject *previous = PyDataMem_SetHandler(handler_capsule), *type, *value, *traceback;
    if (!previous) return NULL;
    PyObject *array = PyObject_Call(empty, arguments, NULL);
    PyErr_Fetch(&type, &value, &traceback);
    Py_XDECREF(PyDataMem_SetHandler(previous));
    PyErr_Restore(type, value, traceback);
    Py_DECREF(previous);
    return array;
}
