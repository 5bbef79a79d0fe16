// Other libraries' tensors as NumPy arrays on the same memory, by way of DLPack.
#pragma once
#include <Python.h>

// know_tensors(dtypes, types) gives the NumPy dtype for each DLPack `code << 8 | bits`, and the exact types of
// PyTorch's plain tensors. It keeps the dict and the list, which may grow.
PyObject *fc_know_tensors(PyObject *module, PyObject *arguments);

// array_of_capsule(capsule, writable) is an array that keeps the capsule, or else the key of the dtype that it lacks.
// `writable` is what to assume if the capsule is too old to say.
PyObject *fc_array_of_capsule(PyObject *module, PyObject *arguments);

// array_of_tensor(x) is an array that keeps x. It is None unless x is a plain tensor whose memory holds its values.
PyObject *fc_array_of_tensor(PyObject *module, PyObject *tensor);

// The tuple, with an array in place of each such tensor.
PyObject *fc_with_arrays_for_tensors(PyObject *operands);
