#pragma once
#include <Python.h>

// numpy.empty(shape, dtype), on memory that an earlier result has freed if there is some.
PyObject *fc_recycled_empty(PyObject *module, PyObject *arguments);
