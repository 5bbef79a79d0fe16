#include "dispatch/signals.h"

#include <unistd.h>

#include "native/fp_mode.h"
#include "native/interrupt.h"
#include "native/system.h"

typedef struct {
    fc_watch watch;
    PyThreadState *thread;
    uint64_t host_mode;
    bool watched;
} absence;

// Python runs handlers on its main thread alone, so no other need take the GIL. The GIL guards this.
static unsigned long main_thread;

static void become_main_thread(void) { main_thread = PyThread_get_thread_ident(); }

int fc_find_main_thread(void) {
    fc_after_fork(become_main_thread);
    become_main_thread();
    // Until it is imported, `threading` would take this thread for the main one too.
    PyObject *threading = PyDict_GetItemString(PyImport_GetModuleDict(), "threading");
    PyObject *thread = threading ? PyObject_CallMethod(threading, "main_thread", NULL) : NULL;
    PyObject *ident = thread ? PyObject_GetAttrString(thread, "ident") : NULL;
    if (ident) main_thread = PyLong_AsUnsignedLong(ident);
    Py_XDECREF(thread);
    Py_XDECREF(ident);
    return PyErr_Occurred() ? -1 : 0;
}

static bool handler_raises(fc_watch *watch) {
    absence *away = (absence *)watch;
    const uint64_t mode = read_fp_mode();
    const int64_t process = getpid();
    write_fp_mode(away->host_mode);
    PyEval_RestoreThread(away->thread);
    // The child has lost the workers, and the items that they held.
    if (!PyErr_CheckSignals() && getpid() != process)
        PyErr_SetString(PyExc_RuntimeError, "a signal handler forked during a call, which only the parent can finish");
    const bool raised = PyErr_Occurred();
    PyEval_SaveThread();
    write_fp_mode(mode);
    return raised;
}

FC_INLINE void leave_python(absence *away) {
    *away = (absence){{handler_raises}, .host_mode = read_fp_mode()};
    if ((away->watched = PyThread_get_thread_ident() == main_thread)) fc_set_watch(&away->watch);
    away->thread = PyEval_SaveThread();
}

// Gives whether a handler raised.
FC_INLINE bool return_to_python(absence *away) {
    if (away->watched) fc_set_watch(NULL);
    PyEval_RestoreThread(away->thread);
    return away->watch.stopped;
}

fc_status fc_call_from_python(int64_t routine, const fc_buffer *buffers, int64_t count, const void *params,
                              int64_t params_bytes, fc_error *error) {
    absence away;
    leave_python(&away);
    const fc_status status = fc_call(routine, buffers, count, params, params_bytes, error);
    return return_to_python(&away) ? FC_INTERRUPTED : status;
}

int64_t fc_replay_from_python(const int64_t *program, void *const *bases, int64_t *times, fc_error *error) {
    absence away;
    leave_python(&away);
    const int64_t failed = fc_replay(program, bases, times, error);
    return return_to_python(&away) ? FC_INTERRUPTED : failed;
}
