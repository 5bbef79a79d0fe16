#define PY_SSIZE_T_CLEAN
#include "dispatch/tensors.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include "native/base.h"

// The layouts of DLPack 1.
enum { ON_CPU = 1, PINNED_FOR_CUDA = 3, PINNED_FOR_ROCM = 11, READ_ONLY = 1, IS_A_COPY = 2 };
enum { COMPLEX = 5 }; // It may be conjugated lazily.

typedef struct {
    char *data;
    int32_t device_type, device_id, rank;
    uint8_t code, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
} dlpack_tensor;

typedef struct {
    uint32_t major, minor;
    void *context, *deleter;
    uint64_t flags;
    dlpack_tensor tensor;
} dlpack_versioned;

typedef struct {
    uint32_t major, minor;
    void *older, *allocate, *export_managed, *import_managed;
    int (*describe)(void *tensor, dlpack_tensor *out);
} dlpack_exchange;

enum { EXCHANGE, IS_NEG, STORAGE, NBYTES, DATA_PTR, NAMES };

static PyObject *dtypes, *plain_types, *note_write, *names[NAMES];

PyObject *fc_know_tensors(PyObject *module, PyObject *arguments) {
    static const char *const spelled[] = {"__dlpack_c_exchange_api__", "is_neg", "untyped_storage", "nbytes",
                                          "data_ptr"};
    PyObject *given_dtypes, *given_types, *function;
    if (PyArray_ImportNumPyAPI() ||
        !PyArg_ParseTuple(arguments, "O!O!O", &PyDict_Type, &given_dtypes, &PyList_Type, &given_types, &function))
        return NULL;
    for (int at = 0; at < NAMES; at++)
        if (!(names[at] = PyUnicode_InternFromString(spelled[at]))) return NULL;
    dtypes = Py_NewRef(given_dtypes), plain_types = Py_NewRef(given_types), note_write = Py_NewRef(function);
    return Py_NewRef(Py_None);
}

static PyObject *array_of(const dlpack_tensor *t, PyObject *owner, bool writable) {
    if (t->device_type != ON_CPU && t->device_type != PINNED_FOR_CUDA && t->device_type != PINNED_FOR_ROCM)
        return PyErr_Format(PyExc_BufferError, "it is on a device of DLPack type %d", t->device_type);
    if (t->lanes != 1 || t->rank < 0 || t->rank > NPY_MAXDIMS)
        return PyErr_Format(PyExc_BufferError, "it has %d axes, and %d values in an element", t->rank, t->lanes);
    PyObject *key = PyLong_FromLong(t->code << 8 | t->bits), *dtype = key ? PyDict_GetItem(dtypes, key) : NULL;
    if (!dtype) return key;
    Py_DECREF(key);
    npy_intp strides[NPY_MAXDIMS];
    bool empty = false;
    for (int axis = 0; axis < t->rank; axis++) {
        empty |= t->shape[axis] == 0;
        if (t->strides) strides[axis] = t->strides[axis] * (t->bits / 8);
    }
    // NumPy would allocate memory in place of a null pointer.
    if (!t->data && !empty) return PyErr_Format(PyExc_BufferError, "it has no memory");
    static char nothing[1];
    PyObject *array =
        PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)Py_NewRef(dtype), t->rank, (const npy_intp *)t->shape,
                             t->strides ? strides : NULL, empty ? nothing : t->data + t->byte_offset,
                             writable ? NPY_ARRAY_WRITEABLE : 0, NULL);
    if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(owner))) Py_CLEAR(array);
    return array;
}

// A capsule that is never marked as used calls the tensor's deleter when it goes.
PyObject *fc_array_of_capsule(PyObject *module, PyObject *arguments) {
    PyObject *capsule;
    int writable;
    if (!PyArg_ParseTuple(arguments, "Op", &capsule, &writable)) return NULL;
    if (!PyCapsule_IsValid(capsule, "dltensor_versioned")) {
        const dlpack_tensor *tensor = PyCapsule_GetPointer(capsule, "dltensor");
        return tensor ? array_of(tensor, capsule, writable) : NULL;
    }
    const dlpack_versioned *managed = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    if (managed->major != 1) return PyErr_Format(PyExc_BufferError, "DLPack %u is not supported", managed->major);
    return array_of(&managed->tensor, capsule, !(managed->flags & (READ_ONLY | IS_A_COPY)));
}

// -1 if it fails.
static int64_t ask(PyObject *object, int name) {
    PyObject *answer = object ? PyObject_CallMethodObjArgs(object, names[name], NULL) : NULL;
    const int64_t value = answer ? PyLong_AsLongLong(answer) : -1;
    Py_XDECREF(answer);
    return value;
}

// PyTorch lets a storage shrink under its tensors.
static bool lies_in_storage(PyObject *storage, const dlpack_tensor *t) {
    const int64_t start = ask(storage, DATA_PTR), bytes = start > 0 ? ask(storage, NBYTES) : -1;
    int64_t last = 0;
    for (int axis = 0; t->strides && axis < t->rank; axis++) last += (t->shape[axis] - 1) * t->strides[axis];
    return (t->strides || !t->rank) && bytes > 0 &&
           (int64_t)((uintptr_t)t->data + t->byte_offset) + (last + 1) * (t->bits / 8) <= start + bytes;
}

static bool is_plain_tensor(PyObject *x) {
    for (Py_ssize_t at = 0, count = plain_types ? PyList_Size(plain_types) : 0; at < count; at++)
        if (PyList_GetItem(plain_types, at) == (PyObject *)Py_TYPE(x)) return true;
    return false;
}

// DLPack's quick way to read a tensor of x's type, or NULL, perhaps with an error set. The table is never freed.
static const dlpack_exchange *exchange_of(PyObject *x) {
    PyObject *capsule = PyObject_GetAttr((PyObject *)Py_TYPE(x), names[EXCHANGE]);
    const dlpack_exchange *exchange = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule);
    return exchange && exchange->major == 1 && exchange->describe ? exchange : NULL;
}

PyObject *fc_array_or_itself(PyObject *x) {
    if (x == Py_None || PyArray_CheckExact(x) || !is_plain_tensor(x)) return Py_NewRef(x);
    PyObject *array = NULL, *storage = NULL;
    const dlpack_exchange *exchange = exchange_of(x);
    dlpack_tensor described;
    if (exchange && ask(x, IS_NEG) == 0 && (storage = PyObject_CallMethodObjArgs(x, names[STORAGE], NULL)) &&
        !exchange->describe(x, &described) && described.code != COMPLEX && lies_in_storage(storage, &described))
        array = array_of(&described, storage, true);
    Py_XDECREF(storage);
    if (array && PyArray_Check(array)) return array;
    Py_XDECREF(array);
    // The slow way says what is wrong.
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
    PyErr_Clear();
    return Py_NewRef(x);
}

PyObject *fc_addresses_and_ids(PyObject *module, PyObject *tensors) {
    const Py_ssize_t count = PyList_Size(tensors);
    if (count < 0) return NULL;
    uintptr_t *addresses = PyMem_Malloc(2 * (size_t)count * sizeof *addresses), *ids = addresses + count;
    if (!addresses) return PyErr_NoMemory();
    const PyTypeObject *type = NULL;
    const dlpack_exchange *exchange = NULL;
    for (Py_ssize_t at = 0; at < count; at++) {
        PyObject *x = PyList_GetItem(tensors, at);
        if (!x) break;
        if (Py_TYPE(x) != type) type = Py_TYPE(x), exchange = exchange_of(x);
        ids[at] = (uintptr_t)x;
        dlpack_tensor described;
        if (exchange && !exchange->describe(x, &described)) {
            addresses[at] = (uintptr_t)described.data + described.byte_offset;
            continue;
        }
        PyErr_Clear();
        addresses[at] = (uintptr_t)ask(x, DATA_PTR);
        if (PyErr_Occurred()) break;
    }
    const Py_ssize_t bytes = count * (Py_ssize_t)sizeof *addresses;
    PyObject *result = PyErr_Occurred() ? NULL : Py_BuildValue("y#y#", addresses, bytes, ids, bytes);
    PyMem_Free(addresses);
    return result;
}

bool fc_note_write(PyObject *tensor) {
    PyObject *done = PyObject_CallFunctionObjArgs(note_write, tensor, NULL);
    Py_XDECREF(done);
    return done;
}
