// The extension module: cffi's, plus the functions that need Python's own API.
#include <Python.h>

#include "dispatch/call.h"
#include "dispatch/known_calls.h"
#include "dispatch/results.h"
#include "native/error.h"

PyObject *fc_init_cffi_module(void);

// A strided operand is passed as the span from its lowest byte to its highest.
static fc_buffer span_of(const Py_buffer *view) {
    fc_buffer span = {view->buf, view->len};
    if (!view->strides || view->len == 0) return span;
    span.bytes = view->itemsize;
    for (int axis = 0; axis < view->ndim; axis++) {
        Py_ssize_t travel = (view->shape[axis] - 1) * view->strides[axis];
        span.bytes += travel < 0 ? -travel : travel;
        if (travel < 0) span.data = (char *)span.data + travel;
    }
    return span;
}

static fc_status acquire(const packet_head *head, PyObject *const *operands, int64_t count, Py_buffer *views,
                         fc_buffer *buffers, int64_t *held, fc_error *error) {
    for (int64_t slot = 0; slot < count; slot++) {
        uint64_t bit = count - slot <= 64 ? UINT64_C(1) << (count - slot - 1) : 0;
        buffers[slot] = (fc_buffer){0};
        if (operands[slot] == Py_None) continue;
        // Asking for no format is what lets bf16 and fp8 arrays through.
        if (PyObject_GetBuffer(operands[slot], &views[*held], head->strided & bit ? PyBUF_STRIDES : PyBUF_SIMPLE)) {
            PyErr_Clear();
            return fc_fail(error, FC_NOT_DENSE, slot, "is not contiguous");
        }
        const Py_buffer *view = &views[(*held)++];
        if (head->written & bit && view->readonly)
            return fc_fail(error, FC_BAD_VALUE, slot, "is read-only, expected writable memory");
        buffers[slot] = span_of(view);
    }
    return FC_OK;
}

// invoke(packet, *operands) gives None, or (status, operand, message). Through cffi, a call costs 2 us more.
static PyObject *invoke(PyObject *module, PyObject *const *arguments, Py_ssize_t argument_count) {
    char *packet;
    Py_ssize_t packet_bytes;
    if (argument_count < 1 || PyBytes_AsStringAndSize(arguments[0], &packet, &packet_bytes) ||
        (size_t)packet_bytes < sizeof(packet_head))
        return PyErr_Format(PyExc_TypeError, "invoke needs a packet");
    const packet_head *head = (const packet_head *)packet;

    int64_t count = argument_count - 1, held = 0;
    Py_buffer few_views[FC_MAX_BUFFERS], *views = few_views;
    fc_buffer few_buffers[FC_MAX_BUFFERS], *buffers = few_buffers;
    if (count > FC_MAX_BUFFERS) {
        if (!(views = PyMem_Calloc((size_t)count, sizeof *views + sizeof *buffers))) return PyErr_NoMemory();
        buffers = (fc_buffer *)(views + count);
    }

    fc_error error;
    fc_status status = acquire(head, arguments + 1, count, views, buffers, &held, &error);
    if (status == FC_OK) {
        PyThreadState *thread = PyEval_SaveThread();
        status = fc_call(head->routine, buffers, count, head + 1, packet_bytes - (Py_ssize_t)sizeof *head, &error);
        PyEval_RestoreThread(thread);
    }
    while (held > 0) PyBuffer_Release(&views[--held]);
    if (views != few_views) PyMem_Free(views);
    if (status != FC_OK) return Py_BuildValue("iLs", (int)status, (long long)error.buffer, error.message);
    Py_INCREF(Py_None);
    return Py_None;
}

// replay(program, times, *bases) gives None, or (step, status, operand, message). A base is an array's first
// element, and the caller vouches for the sizes and strides.
static PyObject *replay(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    if (count < 2) return PyErr_Format(PyExc_TypeError, "replay needs a program and times");
    Py_buffer *views = PyMem_Calloc((size_t)count, sizeof *views + sizeof(void *));
    if (!views) return PyErr_NoMemory();
    void **addresses = (void **)(views + count);
    Py_ssize_t held = 0;
    while (held < count &&
           (arguments[held] == Py_None || !PyObject_GetBuffer(arguments[held], &views[held], PyBUF_STRIDES)))
        addresses[held] = views[held].buf, held++;
    PyObject *result = NULL;
    if (held == count) {
        fc_error error;
        PyThreadState *thread = PyEval_SaveThread();
        long long failed = fc_replay(addresses[0], addresses + 2, addresses[1], &error);
        PyEval_RestoreThread(thread);
        result = failed ? Py_BuildValue("LLLs", failed >> 8, failed & 255, (long long)error.buffer, error.message)
                        : Py_BuildValue("");
    }
    while (held > 0) PyBuffer_Release(&views[--held]);
    PyMem_Free(views);
    return result;
}

// The head of DLPack's tensor, and what precedes it in a versioned capsule.
typedef struct {
    void *data;
    int32_t device_type, device_id, rank;
    uint8_t code, bits;
} dlpack_tensor;

typedef struct {
    uint32_t major, minor;
    void *context, *deleter;
    uint64_t flags;
    dlpack_tensor tensor;
} dlpack_versioned;

// relabel_dlpack(capsule, codes) returns the tensor's type code. If that is in `codes`, the tensor is
// relabelled as unsigned integers of the same width, which NumPy accepts.
static PyObject *relabel_dlpack(PyObject *module, PyObject *arguments) {
    enum { DLPACK_UNSIGNED = 1 };
    PyObject *capsule, *codes;
    if (!PyArg_ParseTuple(arguments, "OO", &capsule, &codes)) return NULL;
    dlpack_tensor *tensor;
    if (PyCapsule_IsValid(capsule, "dltensor_versioned")) {
        dlpack_versioned *managed = PyCapsule_GetPointer(capsule, "dltensor_versioned");
        if (managed->major != 1) return PyErr_Format(PyExc_BufferError, "DLPack %u is not supported", managed->major);
        tensor = &managed->tensor;
    } else if (!(tensor = PyCapsule_GetPointer(capsule, "dltensor"))) {
        return NULL;
    }
    PyObject *code = PyLong_FromLong(tensor->code);
    int listed = code ? PySequence_Contains(codes, code) : -1;
    if (listed > 0) tensor->code = DLPACK_UNSIGNED;
    if (listed < 0) Py_CLEAR(code);
    return code;
}

static PyMethodDef functions[] = {
    {"invoke", (PyCFunction)(void (*)(void))invoke, METH_FASTCALL, NULL},
    {"replay", (PyCFunction)(void (*)(void))replay, METH_FASTCALL, NULL},
    {"exact_key", (PyCFunction)(void (*)(void))fc_exact_key, METH_FASTCALL, NULL},
    {"run_known", (PyCFunction)(void (*)(void))fc_run_known, METH_FASTCALL, NULL},
    {"span_of", fc_span_of, METH_O, NULL},
    {"set_allocator", fc_set_allocator, METH_O, NULL},
    {"relabel_dlpack", relabel_dlpack, METH_VARARGS, NULL},
    {"recycled_empty", fc_recycled_empty, METH_VARARGS, NULL},
    {0},
};

PyMODINIT_FUNC PyInit__fuelcpu_native(void) {
    PyObject *module = fc_init_cffi_module();
    if (module && PyModule_AddFunctions(module, functions)) Py_CLEAR(module);
    return module;
}
