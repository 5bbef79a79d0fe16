// The extension module: cffi's, plus the functions that need Python's own API.
#include <Python.h>

#include "dispatch/call.h"
#include "dispatch/known_calls.h"
#include "dispatch/results.h"
#include "dispatch/signals.h"
#include "dispatch/tensors.h"
#include "native/error.h"

PyObject *fc_init_cffi_module(void);

static fc_status acquire(const packet_head *head, PyObject *const *operands, int64_t count, Py_buffer *views,
                         fc_view *layouts, fc_buffer *buffers, int64_t *held, fc_error *error) {
    for (int64_t slot = 0; slot < count; slot++) {
        uint64_t bit = count - slot <= 64 ? UINT64_C(1) << (count - slot - 1) : 0;
        buffers[slot] = (fc_buffer){0};
        if (operands[slot] == Py_None) continue;
        // Asking for no format is what lets bf16 and fp8 arrays through.
        if (PyObject_GetBuffer(operands[slot], &views[*held], PyBUF_STRIDES)) {
            PyErr_Clear();
            return fc_fail(error, FC_NOT_DENSE, slot, "is not contiguous");
        }
        const Py_buffer *view = &views[(*held)++];
        if (head->written & bit && view->readonly)
            return fc_fail(error, FC_BAD_VALUE, slot, "is read-only, expected writable memory");
        layouts[slot] =
            (fc_view){view->ndim, view->itemsize, (const int64_t *)view->shape, (const int64_t *)view->strides};
        buffers[slot] = fc_operand(view->buf, view->len, PyBuffer_IsContiguous(view, 'C') ? NULL : &layouts[slot],
                                   head->strided & bit);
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
    fc_view few_layouts[FC_MAX_BUFFERS], *layouts = few_layouts;
    if (count > FC_MAX_BUFFERS) {
        if (!(views = PyMem_Calloc((size_t)count, sizeof *views + sizeof *buffers + sizeof *layouts)))
            return PyErr_NoMemory();
        buffers = (fc_buffer *)(views + count);
        layouts = (fc_view *)(buffers + count);
    }

    fc_error error;
    fc_status status = acquire(head, arguments + 1, count, views, layouts, buffers, &held, &error);
    const int64_t params_bytes = packet_bytes - (Py_ssize_t)sizeof *head;
    if (status == FC_OK) status = fc_call_from_python(head->routine, buffers, count, head + 1, params_bytes, &error);
    while (held > 0) PyBuffer_Release(&views[--held]);
    if (views != few_views) PyMem_Free(views);
    if (status == FC_INTERRUPTED) return NULL;
    if (status != FC_OK) return Py_BuildValue("iLs", (int)status, (long long)error.buffer, error.message);
    Py_INCREF(Py_None);
    return Py_None;
}

// replay(segment, times, *bases) gives None, or (step, status, operand, message). A base is an array's first
// element or an address, and the caller vouches for the sizes and strides.
static PyObject *replay(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    if (count < 2) return PyErr_Format(PyExc_TypeError, "replay needs a segment and times");
    Py_buffer *views = PyMem_Calloc((size_t)count, sizeof *views + sizeof(void *));
    if (!views) return PyErr_NoMemory();
    void **addresses = (void **)(views + count);
    Py_ssize_t held = 0;
    for (; held < count; held++) {
        PyObject *base = arguments[held];
        if (PyLong_CheckExact(base))
            views[held].buf = PyLong_AsVoidPtr(base);
        else if (base != Py_None && PyObject_GetBuffer(base, &views[held], PyBUF_STRIDES))
            break;
        addresses[held] = views[held].buf;
    }
    PyObject *result = NULL;
    if (held == count) {
        fc_error error;
        long long failed = fc_replay_from_python(addresses[0], addresses + 2, addresses[1], &error);
        if (failed != FC_INTERRUPTED)
            result = failed ? Py_BuildValue("LLLs", failed >> 8, failed & 255, (long long)error.buffer, error.message)
                            : Py_BuildValue("");
    }
    while (held > 0) PyBuffer_Release(&views[--held]);
    PyMem_Free(views);
    return result;
}

static PyObject *array_or_itself(PyObject *module, PyObject *x) { return fc_array_or_itself(x); }

static PyMethodDef functions[] = {
    {"invoke", (PyCFunction)(void (*)(void))invoke, METH_FASTCALL, NULL},
    {"replay", (PyCFunction)(void (*)(void))replay, METH_FASTCALL, NULL},
    {"exact_key", (PyCFunction)(void (*)(void))fc_exact_key, METH_FASTCALL, NULL},
    {"run", (PyCFunction)(void (*)(void))fc_run, METH_FASTCALL, NULL},
    {"know_runner", fc_know_runner, METH_VARARGS, NULL},
    {"span_of", fc_span_of, METH_O, NULL},
    {"array_of_capsule", fc_array_of_capsule, METH_VARARGS, NULL},
    {"know_tensors", fc_know_tensors, METH_VARARGS, NULL},
    {"array_or_itself", array_or_itself, METH_O, NULL},
    {"addresses_and_ids", fc_addresses_and_ids, METH_O, NULL},
    {"recycled_empty", fc_recycled_empty, METH_VARARGS, NULL},
    {0},
};

PyMODINIT_FUNC PyInit__fuelcpu_native(void) {
    PyObject *module = fc_init_cffi_module();
    if (module && (PyModule_AddFunctions(module, functions) || fc_find_main_thread())) Py_CLEAR(module);
    return module;
}
