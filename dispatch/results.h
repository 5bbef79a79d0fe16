#pragma once
#include <Python.h>

// numpy.empty(shape, dtype), on memory that an earlier result has freed if there is some.
PyObject *fc_recycled_empty(PyObject *module, PyObject *arguments);

// set_allocator(handler) sets NumPy's for this thread, and gives the one before. None is one that zeroes all memory.
PyObject *fc_set_allocator(PyObject *module, PyObject *handler);
