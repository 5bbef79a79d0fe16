#include "dispatch/known_calls.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include "dispatch/call.h"
#include "dispatch/signals.h"
#include "dispatch/tensors.h"

// Below this a call keeps the GIL, since handing that over would take longer than the work.
enum { SMALL_CALL_BYTES = 8192 };
enum { KEY_WORDS = 256, MOST_DEPTH = 8 };
enum { OF_INT, OF_FLOAT, OF_TEXT, OF_BYTES, OF_TUPLE, OF_LIST, OF_DTYPE, OF_ARRAY, OF_SCALAR, OF_SINGLETON };
enum { KIND_BITS = 4 };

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
           PyArray_ISNBO(dtype->byteorder) && !PyDataType_HASFIELDS(dtype);
}

static bool put_scalar(key *k, PyObject *x) {
    PyArray_Descr *dtype = PyArray_DescrFromScalar(x);
    if (!dtype) return PyErr_Clear(), false;
    const int type = dtype->type_num;
    const bool fits = PyTypeNum_ISNUMBER(type) && PyDataType_ELSIZE(dtype) <= 8;
    Py_DECREF(dtype);
    int64_t value = 0;
    if (fits) PyArray_ScalarAsCtype(x, &value);
    return fits && put(k, OF_SCALAR, type, &value, 8);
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
    if (PyBytes_CheckExact(x)) return put(k, OF_BYTES, PyBytes_Size(x), PyBytes_AsString(x), PyBytes_Size(x));
    bool is_list = PyList_CheckExact(x);
    if (is_list || PyTuple_Check(x)) {
        Py_ssize_t length = is_list ? PyList_Size(x) : PyTuple_Size(x);
        bool fits = depth < MOST_DEPTH && put(k, is_list ? OF_LIST : OF_TUPLE, length, NULL, 0);
        for (Py_ssize_t at = 0; fits && at < length; at++)
            fits = put_value(k, is_list ? PyList_GetItem(x, at) : PyTuple_GetItem(x, at), depth + 1);
        return fits;
    }
    if (PyArray_CheckAnyScalarExact(x)) return put_scalar(k, x);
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

static PyObject *new_result(PyObject *kind, PyObject *allocate) {
    PyObject *shape = PyTuple_GetItem(kind, 0), *dtype = PyTuple_GetItem(kind, 1);
    if (allocate != Py_None) return PyObject_CallFunctionObjArgs(allocate, shape, dtype, NULL);
    npy_intp sizes[NPY_MAXDIMS];
    int rank = (int)min_i64(PyTuple_Size(shape), NPY_MAXDIMS);
    for (int axis = 0; axis < rank; axis++) sizes[axis] = PyLong_AsSsize_t(PyTuple_GetItem(shape, axis));
    return PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)Py_NewRef(dtype), rank, sizes, NULL, NULL, 0, NULL);
}

static bool call_on(PyObject *packet, PyObject *const *arrays, int64_t count) {
    const packet_head *head = (const packet_head *)PyBytes_AsString(packet);
    int64_t params_bytes = PyBytes_Size(packet) - (int64_t)sizeof *head;
    fc_buffer buffers[FC_MAX_BUFFERS];
    fc_view views[FC_MAX_BUFFERS];
    int64_t sizes[KEY_WORDS], used = 0, bytes = 0;
    for (int64_t slot = 0; slot < count; slot++) {
        PyArrayObject *array = (PyArrayObject *)arrays[slot];
        uint64_t bit = UINT64_C(1) << (count - slot - 1);
        buffers[slot] = (fc_buffer){0};
        if (arrays[slot] == Py_None) continue;
        if (!PyArray_CheckExact(arrays[slot]) || (head->written & bit && !PyArray_ISWRITEABLE(array))) return false;
        buffers[slot] = operand_of(array, &views[slot], head->strided & bit);
        bytes += min_i64(PyArray_NBYTES(array), SMALL_CALL_BYTES);
        if (!buffers[slot].view) continue;
        // Another thread may give the array a new shape, which frees the old one.
        fc_view *view = &views[slot];
        if (used + 2 * view->rank > KEY_WORDS) return false;
        view->shape = memcpy(sizes + used, view->shape, 8 * (size_t)view->rank);
        view->strides = memcpy(sizes + used + view->rank, view->strides, 8 * (size_t)view->rank);
        used += 2 * view->rank;
    }
    fc_error error;
    fc_status status = (bytes < SMALL_CALL_BYTES ? fc_call : fc_call_from_python)(head->routine, buffers, count,
                                                                                  head + 1, params_bytes, &error);
    return status == FC_OK;
}

// `kinds` has the shape and dtype of each result. It gives NULL if the call is refused.
static PyObject *call_into_new(PyObject *packet, PyObject *kinds, PyObject *allocate, PyObject **arrays,
                               int64_t count) {
    const int64_t results = PyList_Size(kinds);
    PyObject *made = count + results <= FC_MAX_BUFFERS ? PyTuple_New(results) : NULL;
    for (int64_t at = 0; made && at < results; at++) {
        if ((arrays[count + at] = new_result(PyList_GetItem(kinds, at), allocate)))
            PyTuple_SetItem(made, at, arrays[count + at]);
        else
            Py_CLEAR(made);
    }
    if (!made) return PyErr_Clear(), NULL;
    PyObject *result = call_on(packet, arrays, count + results) ? Py_NewRef(results > 1 ? made : arrays[count]) : NULL;
    Py_DECREF(made);
    return result;
}

// None if the call is not known or is refused, or has further results beside `out`.
static PyObject *run_on_arrays(PyObject *known, PyObject *options, PyObject *out, PyObject *const *given,
                               int64_t count) {
    key k;
    k.count = k.takes_arrays = 0;
    bool plain = put_value(&k, options, 0);
    k.takes_arrays = true;
    plain = plain && put_value(&k, out, 0) && put(&k, OF_TUPLE, count, NULL, 0);
    for (int64_t slot = 0; plain && slot < count; slot++) plain = put_value(&k, given[slot], 1);
    if (!plain) return Py_NewRef(Py_None);
    PyObject *name = PyBytes_FromStringAndSize((const char *)k.words, 8 * k.count);
    if (!name) return NULL;
    PyObject *entry = PyDict_GetItemWithError(known, name), *arrays[FC_MAX_BUFFERS], *result = NULL;
    Py_DECREF(name);
    if (!entry) return Py_NewRef(Py_None);

    Py_INCREF(entry); // Another thread may drop it while this one runs.
    for (int64_t slot = 0; slot < count; slot++) arrays[slot] = given[slot];
    PyObject *packet = PyTuple_GetItem(entry, 0), *kinds = PyTuple_GetItem(entry, 1);
    if (kinds != Py_None && out == Py_None) {
        result = call_into_new(packet, kinds, PyTuple_GetItem(entry, 2), arrays, count);
    } else if (kinds == Py_None || PyList_Size(kinds) == 1) {
        if (kinds != Py_None) arrays[count++] = out;
        result = call_on(packet, arrays, count) ? Py_NewRef(arrays[count - 1]) : NULL;
    }
    Py_DECREF(entry);
    return result || PyErr_Occurred() ? result : Py_NewRef(Py_None);
}

// `given` is out and then the operands.
static PyObject *run_known(PyObject *known, PyObject *options, PyObject *const *given, int64_t count) {
    PyObject *arrays[FC_MAX_BUFFERS], *result = NULL;
    int64_t taken = 0;
    while (taken < count && (arrays[taken] = fc_array_or_itself(given[taken]))) taken++;
    const bool out_is_tensor = taken && arrays[0] != given[0];
    if (taken == count && (!out_is_tensor || fc_note_write(given[0])))
        result = run_on_arrays(known, options, arrays[0], arrays + 1, count - 1);
    if (out_is_tensor && result == arrays[0]) {
        Py_DECREF(result);
        result = Py_NewRef(given[0]);
    }
    while (taken > 0) Py_DECREF(arrays[--taken]);
    return result;
}

static PyObject *tracers, *run_slowly, *known_name;

PyObject *fc_know_runner(PyObject *module, PyObject *arguments) {
    PyObject *dict, *function;
    if (PyArray_ImportNumPyAPI() || !PyArg_ParseTuple(arguments, "O!O", &PyDict_Type, &dict, &function) ||
        !(known_name = PyUnicode_InternFromString("known")))
        return NULL;
    tracers = Py_NewRef(dict), run_slowly = Py_NewRef(function);
    return Py_NewRef(Py_None);
}

PyObject *fc_run(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    enum { PLAN, OPTIONS, OUT, OPERANDS };
    if (count < OPERANDS || !tracers) return PyErr_Format(PyExc_TypeError, "run needs a planner, options and out");
    if (!PyDict_Size(tracers) && count - OUT <= FC_MAX_BUFFERS) {
        PyObject *known = PyObject_GetAttr(arguments[PLAN], known_name);
        PyObject *result = known ? run_known(known, arguments[OPTIONS], arguments + OUT, count - OUT) : NULL;
        Py_XDECREF(known);
        if (result != Py_None) return result;
        Py_DECREF(result);
    }
    PyObject *operands = PyTuple_New(count - OPERANDS);
    if (!operands) return NULL;
    for (Py_ssize_t at = OPERANDS; at < count; at++) PyTuple_SetItem(operands, at - OPERANDS, Py_NewRef(arguments[at]));
    PyObject *result =
        PyObject_CallFunctionObjArgs(run_slowly, arguments[PLAN], arguments[OPTIONS], arguments[OUT], operands, NULL);
    Py_DECREF(operands);
    return result;
}
