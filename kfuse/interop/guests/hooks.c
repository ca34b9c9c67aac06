/* Between Python and the forwarder: methods for CuPy's `MemoryHook`, each of which passes two of its keywords on,
 * what the forwarder calls in Python, and a quick way to launch. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "../../executor/executor.h"
#include "../../executor/python.h"

enum { FUNCTION, FIRST_NAME, SECOND_NAME, NONE };

static uint64_t keyword(object *wanted, object *const *values, object *names) {
    ptrdiff_t count = names ? PyTuple_Size(names) : 0;
    for (ptrdiff_t k = 0; k < count; k++) /* both are interned, as a rule */
        if (PyTuple_GetItem(names, k) == wanted) return (uint64_t)PyLong_AsVoidPtr(values[k]);
    for (ptrdiff_t k = 0; k < count; k++)
        if (!PyUnicode_Compare(PyTuple_GetItem(names, k), wanted)) return (uint64_t)PyLong_AsVoidPtr(values[k]);
    return 0;
}

static object *pass_on(object *self, object *const *given, ptrdiff_t count, object *names) {
    void (*function)(uint64_t, uint64_t) =
        (void (*)(uint64_t, uint64_t))(uintptr_t)PyLong_AsVoidPtr(PyTuple_GetItem(self, FUNCTION));
    if (function) {
        uint64_t first = keyword(PyTuple_GetItem(self, FIRST_NAME), given + count, names);
        uint64_t second = keyword(PyTuple_GetItem(self, SECOND_NAME), given + count, names);
        if (PyErr_Occurred()) return NULL;
        void *state = PyEval_SaveThread(); /* it may wait for a stream, and that for a callback in Python */
        function(first, second);
        PyEval_RestoreThread(state);
    }
    Py_IncRef(PyTuple_GetItem(self, NONE));
    return PyTuple_GetItem(self, NONE);
}

/* `parts` is a tuple, as the names above have it. With a function of 0, the method does nothing. */
object *kfuse_make_hook(object *parts) {
    static method hook = {"hook", (object * (*)(object *, object *const *, ptrdiff_t))(void (*)(void))pass_on,
                          FAST_CALL | WITH_KEYWORDS, NULL};
    return PyCFunction_NewEx(&hook, parts, NULL);
}

static object *pending;

/* Set the function that `kfuse_call_soon` calls. The caller keeps it alive. */
void kfuse_set_pending(object *function) { pending = function; }

static int call_pending(void *none) {
    (void)none;
    object *result = PyObject_CallFunctionObjArgs(pending, NULL);
    Py_DecRef(result);
    return result ? 0 : -1;
}

/* Have the main thread call it between two instructions. Any thread may ask for that, without Python's lock. */
void kfuse_call_soon(void) { Py_AddPendingCall(call_pending, NULL); }

static const char *libraries;

/* Set the packages whose frames are not the user's, each between two dots. The caller keeps the text alive. */
void kfuse_skip_libraries(const char *names) { libraries = names; }

/* Let go of an object, and return its attribute. */
static object *follow(object *from, const char *name) {
    object *found = from ? PyObject_GetAttrString(from, name) : NULL;
    Py_DecRef(from);
    return found;
}

static int is_library_frame(object *frame) {
    char package[64];
    object *globals = PyObject_GetAttrString(frame, "f_globals");
    object *name = globals ? PyDict_GetItemString(globals, "__name__") : NULL;
    const char *text = name ? PyUnicode_AsUTF8AndSize(name, NULL) : NULL;
    if (text) snprintf(package, sizeof package, ".%.*s.", (int)strcspn(text, "."), text);
    Py_DecRef(globals);
    return text && strstr(libraries, package);
}

/* Return the user's file and line, or NULL. It runs no bytecode, in which a signal's handler would raise what nobody
 * could catch. */
const char *kfuse_find_line(void) {
    static _Thread_local char line[256];
    object *kind, *error, *trace;
    int state = PyGILState_Ensure();
    PyErr_Fetch(&kind, &error, &trace);
    object *frame = PyEval_GetFrame();
    for (Py_IncRef(frame); frame && is_library_frame(frame);) frame = follow(frame, "f_back");
    object *file = frame ? follow(PyObject_GetAttrString(frame, "f_code"), "co_filename") : NULL;
    const char *path = file ? PyUnicode_AsUTF8AndSize(file, NULL) : NULL, *slash = path ? strrchr(path, '/') : NULL;
    if (path) snprintf(line, sizeof line, "%s:%d", slash ? slash + 1 : path, PyFrame_GetLineNumber(frame));
    Py_DecRef(file), Py_DecRef(frame);
    PyErr_Restore(kind, error, trace);
    PyGILState_Release(state);
    return path ? line : NULL;
}

/* ctypes would take longer over eleven arguments than the driver over the launch. The kernel's own follow these. */
int kfuse_launch_packed(kfuse_launcher *launch, const char *packed) {
    enum { BUFFER_POINTER = 1, BUFFER_SIZE };
    struct {
        void *function;
        uint32_t grid[3], block[3], shared_bytes;
        void *stream;
        size_t size;
    } its;
    memcpy(&its, packed, sizeof its);
    void *extra[] = {(void *)BUFFER_POINTER, (void *)(packed + sizeof its), (void *)BUFFER_SIZE, &its.size, NULL};
    void *state = PyEval_SaveThread();
    int status = launch(its.function, its.grid[0], its.grid[1], its.grid[2], its.block[0], its.block[1], its.block[2],
                        its.shared_bytes, its.stream, NULL, its.size ? extra : NULL);
    PyEval_RestoreThread(state);
    return status;
}
