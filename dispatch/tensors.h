// Other libraries' tensors as NumPy arrays on the same memory, by way of DLPack.
#pragma once
#include <Python.h>
#include <stdbool.h>

// know_tensors(dtypes, types, note_write) gives the NumPy dtype for each DLPack `code << 8 | bits`, and the exact types
// of PyTorch's plain tensors. It keeps the dict and the list, which may grow.
PyObject *fc_know_tensors(PyObject *module, PyObject *arguments);

// array_of_capsule(capsule, writable) is an array that keeps the capsule, or else the key of the dtype that it lacks.
// `writable` is what to assume if the capsule is too old to say.
PyObject *fc_array_of_capsule(PyObject *module, PyObject *arguments);

// An array that keeps the storage, if x is a plain tensor whose memory holds its values. Otherwise x.
PyObject *fc_array_or_itself(PyObject *x);

// False if `note_write` raised.
bool fc_note_write(PyObject *tensor);

// addresses_and_ids(list of tensors) gives two bytes objects, to be compared: where their data lie, and which objects
// they are. Python takes about twice as long to ask each for its `data_ptr` and `id`.
PyObject *fc_addresses_and_ids(PyObject *module, PyObject *tensors);
