// The short way for an eager op that has been planned before. See fuelcpu/ops/_runner.py.
#pragma once
#include <Python.h>

#include "native/views.h"

_Static_assert(sizeof(Py_ssize_t) == sizeof(int64_t), "a view points at Python's own sizes");

// A routine that has an operand's strides among its parameters takes it `as_span`, from its lowest byte to its highest.
static inline fc_buffer fc_operand(void *first, int64_t bytes, const fc_view *view, bool as_span) {
    const fc_buffer operand = {first, bytes, bytes ? view : NULL};
    return as_span ? span_of_buffer(&operand) : operand;
}

// The leading words of a packet. The routine's parameters follow them.
typedef struct {
    int64_t routine;
    uint64_t written, strided; // a bit for each operand, counted from the last
} packet_head;

// exact_key(options, *operands) gives bytes that differ unless the options are the same in type and bits, and the
// operands in shape and dtype. It gives None if there is a value of another kind.
PyObject *fc_exact_key(PyObject *module, PyObject *const *arguments, Py_ssize_t count);

// know_runner(tracers, run_slowly) must come before any `run`.
PyObject *fc_know_runner(PyObject *module, PyObject *arguments);

// run(plan, options, out, *operands) looks the last three up by their key in `plan.known`, where an entry is (packet,
// shape, dtype, allocate, ...). All else, and any call while there are tracers, goes to `run_slowly`.
PyObject *fc_run(PyObject *module, PyObject *const *arguments, Py_ssize_t count);

// span_of(array) gives the addresses of its first element and of its lowest byte, and the length up to its highest.
PyObject *fc_span_of(PyObject *module, PyObject *array);
