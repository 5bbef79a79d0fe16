#include "dispatch/known_calls.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include "dispatch/call.h"
#include "dispatch/signals.h"
#include "dispatch/tensors.h"

enum { KEY_WORDS = 256, MOST_DEPTH = 8 };
enum { OF_INT, OF_FLOAT, OF_TEXT, OF_TUPLE, OF_LIST, OF_DTYPE, OF_ARRAY, OF_SINGLETON, KIND_BITS = 3 };

typedef struct {
    bool takes_arrays;
    int64_t count, words[KEY_WORDS];
} key;

static bool put(key *k, int kind, int64_t detail, const void *data, int64_t bytes) {
    int64_t words = ceil_div(bytes, 8);
    if (k->count + 1 + words > KEY_WORDS) return false;
    k->words[k->count + words] = 0;
    k->words[k->count] = detail << KIND_BITS | kind;
    if (bytes) memcpy(k->words + k->count + 1, data, (size_t)bytes);
    k->count += 1 + words;
    return true;
}

// A number says all about these. Strings, dates and records have more to them.
static bool is_plain_dtype(const PyArray_Descr *dtype) {
    return (PyTypeNum_ISNUMBER(dtype->type_num) || PyTypeNum_ISUSERDEF(dtype->type_num)) &&
           PyArray_ISNBO(dtype->byteorder);
}

static bool put_value(key *k, PyObject *x, int depth) {
    if (k->takes_arrays && PyArray_CheckExact(x)) {
        PyArrayObject *array = (PyArrayObject *)x;
        int rank = PyArray_NDIM(array);
        return is_plain_dtype(PyArray_DESCR(array)) &&
               put(k, OF_ARRAY, PyArray_TYPE(array) << 8 | rank, PyArray_DIMS(array), rank * (int64_t)sizeof(npy_intp));
    }
    if (x == Py_None || PyBool_Check(x)) return put(k, OF_SINGLETON, x == Py_None ? 2 : x == Py_True, NULL, 0);
    if (PyLong_CheckExact(x)) {
        int overflow;
        long long value = PyLong_AsLongLongAndOverflow(x, &overflow);
        return !overflow && put(k, OF_INT, 0, &value, 8);
    }
    if (PyFloat_CheckExact(x)) return put(k, OF_FLOAT, 0, &(double){PyFloat_AsDouble(x)}, 8);
    if (PyUnicode_CheckExact(x)) {
        Py_ssize_t length;
        const char *text = PyUnicode_AsUTF8AndSize(x, &length);
        if (!text) PyErr_Clear();
        return text && put(k, OF_TEXT, length, text, length);
    }
    bool is_list = PyList_CheckExact(x);
    if (is_list || PyTuple_Check(x)) {
        Py_ssize_t length = is_list ? PyList_Size(x) : PyTuple_Size(x);
        bool fits = depth < MOST_DEPTH && put(k, is_list ? OF_LIST : OF_TUPLE, length, NULL, 0);
        for (Py_ssize_t at = 0; fits && at < length; at++)
            fits = put_value(k, is_list ? PyList_GetItem(x, at) : PyTuple_GetItem(x, at), depth + 1);
        return fits;
    }
    // NumPy's scalar classes, such as np.float32, last as long as the process.
    if (PyType_Check(x) && !(PyType_GetFlags((PyTypeObject *)x) & Py_TPFLAGS_HEAPTYPE))
        return put(k, OF_SINGLETON, 3, &x, sizeof x);
    return PyArray_DescrCheck(x) && is_plain_dtype((PyArray_Descr *)x) &&
           put(k, OF_DTYPE, ((PyArray_Descr *)x)->type_num, NULL, 0);
}

PyObject *fc_exact_key(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    if (PyArray_ImportNumPyAPI()) return NULL;
    key k;
    k.count = 0;
    for (Py_ssize_t at = 0; at < count; at++) {
        k.takes_arrays = at > 0;
        if (!put_value(&k, arguments[at], 0)) return Py_NewRef(Py_None);
    }
    return PyBytes_FromStringAndSize((const char *)k.words, 8 * k.count);
}

static fc_buffer operand_of(PyArrayObject *array, fc_view *view, bool as_span) {
    *view = (fc_view){PyArray_NDIM(array), PyArray_ITEMSIZE(array), (const int64_t *)PyArray_DIMS(array),
                      (const int64_t *)PyArray_STRIDES(array)};
    return fc_operand(PyArray_DATA(array), PyArray_NBYTES(array), PyArray_IS_C_CONTIGUOUS(array) ? NULL : view,
                      as_span);
}

PyObject *fc_span_of(PyObject *module, PyObject *array) {
    if (PyArray_ImportNumPyAPI()) return NULL;
    if (!PyArray_Check(array)) return PyErr_Format(PyExc_TypeError, "span_of needs an array");
    fc_buffer whole = operand_of((PyArrayObject *)array, &(fc_view){0}, true);
    return Py_BuildValue("KKL", (unsigned long long)(uintptr_t)PyArray_DATA((PyArrayObject *)array),
                         (unsigned long long)(uintptr_t)whole.data, (long long)whole.bytes);
}

static PyObject *new_result(PyObject *shape, PyObject *dtype, PyObject *allocate) {
    if (allocate != Py_None) return PyObject_CallFunctionObjArgs(allocate, shape, dtype, NULL);
    npy_intp sizes[NPY_MAXDIMS];
    int rank = (int)min_i64(PyTuple_Size(shape), NPY_MAXDIMS);
    for (int axis = 0; axis < rank; axis++) sizes[axis] = PyLong_AsSsize_t(PyTuple_GetItem(shape, axis));
    return PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)Py_NewRef(dtype), rank, sizes, NULL, NULL, 0, NULL);
}

static bool call_on(PyObject *packet, PyObject *const *arrays, int64_t count) {
    const packet_head *head = (const packet_head *)PyBytes_AsString(packet);
    int64_t params_bytes = PyBytes_Size(packet) - (int64_t)sizeof *head;
    if (head->written != 1) return false;
    fc_buffer buffers[FC_MAX_BUFFERS];
    fc_view views[FC_MAX_BUFFERS];
    int64_t sizes[KEY_WORDS], used = 0;
    for (int64_t slot = 0; slot < count; slot++) {
        PyArrayObject *array = (PyArrayObject *)arrays[slot];
        uint64_t bit = UINT64_C(1) << (count - slot - 1);
        buffers[slot] = (fc_buffer){0};
        if (arrays[slot] == Py_None) continue;
        if (!PyArray_CheckExact(arrays[slot]) || (head->written & bit && !PyArray_ISWRITEABLE(array))) return false;
        buffers[slot] = operand_of(array, &views[slot], head->strided & bit);
        if (!buffers[slot].view) continue;
        // Another thread may give the array a new shape, which frees the old one.
        fc_view *view = &views[slot];
        if (used + 2 * view->rank > KEY_WORDS) return false;
        view->shape = memcpy(sizes + used, view->shape, 8 * (size_t)view->rank);
        view->strides = memcpy(sizes + used + view->rank, view->strides, 8 * (size_t)view->rank);
        used += 2 * view->rank;
    }
    fc_error error;
    fc_status status = fc_call_from_python(head->routine, buffers, count, head + 1, params_bytes, &error);
    return status == FC_OK;
}

static PyObject *run_on_arrays(PyObject *module, PyObject *const *arguments) {
    PyObject *name = fc_exact_key(module, arguments + 1, 3);
    if (!name) return NULL;
    PyObject *entry = PyDict_GetItem(arguments[0], name), *arrays[FC_MAX_BUFFERS], *result = NULL;
    Py_DECREF(name);
    int64_t count = PyTuple_Size(arguments[3]);
    if (!entry || count >= FC_MAX_BUFFERS) return Py_NewRef(Py_None);

    Py_INCREF(entry); // Another thread may drop it while this one runs.
    for (int64_t slot = 0; slot < count; slot++) arrays[slot] = PyTuple_GetItem(arguments[3], slot);
    PyObject *shape = PyTuple_GetItem(entry, 1);
    if (shape == Py_None)
        result = Py_NewRef(arrays[--count]);
    else if (arguments[2] != Py_None)
        result = Py_NewRef(arguments[2]);
    else if (!(result = new_result(shape, PyTuple_GetItem(entry, 2), PyTuple_GetItem(entry, 3))))
        PyErr_Clear();
    arrays[count] = result;
    if (result && !call_on(PyTuple_GetItem(entry, 0), arrays, count + 1)) Py_CLEAR(result);
    Py_DECREF(entry);
    return result || PyErr_Occurred() ? result : Py_NewRef(Py_None);
}

PyObject *fc_run_known(PyObject *module, PyObject *const *arguments, Py_ssize_t given) {
    if (given != 4 || !PyDict_Check(arguments[0]) || !PyTuple_Check(arguments[3]))
        return PyErr_Format(PyExc_TypeError, "run_known needs a dict, options, out and a tuple");
    PyObject *operands = fc_with_arrays_for_tensors(arguments[3]);
    if (!operands) return NULL;
    PyObject *result = run_on_arrays(module, (PyObject *[]){arguments[0], arguments[1], arguments[2], operands});
    Py_DECREF(operands);
    return result;
}
