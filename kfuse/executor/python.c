/* The executor's functions as Python's own, which are several times quicker to call than those of ctypes.
 *
 * Tables, tapes and arguments are `bytes`. The callers are in tables.py and backends/cuda/chains.py.
 */

#include "python.h"

#include <string.h>

#include "executor.h"

#define DATA(bytes) ((void *)PyBytes_AsString(bytes))

/* match(key, tape) */
static object *match(object *none, object *const *given, ptrdiff_t count) {
    (void)none, (void)count;
    return PyBool_FromLong(kfuse_match(DATA(given[0]), DATA(given[1]), (uint32_t)PyBytes_Size(given[1])));
}

/* pack(moves, size, tape[, scratch]): the arguments, or None if an allocation has no memory yet. */
static object *pack(object *none, object *const *given, ptrdiff_t count) {
    long long size = PyLong_AsLongLong(given[1]), scratch = count > 3 ? PyLong_AsLongLong(given[3]) : 0;
    object *arguments = PyBytes_FromStringAndSize(NULL, size);
    if (!arguments) return NULL;
    if (kfuse_pack(DATA(given[0]), DATA(given[2]), (uint64_t)scratch, memset(DATA(arguments), 0, (size_t)size)))
        return arguments;
    Py_DecRef(arguments);
    Py_IncRef(none);
    return none;
}

/* launch(chain, the address of a stream, arguments). The driver may wait, so other threads run meanwhile. */
static object *launch(object *none, object *const *given, ptrdiff_t count) {
    (void)none, (void)count;
    void *chain = DATA(given[0]), *stream = PyLong_AsVoidPtr(given[1]), *arguments = DATA(given[2]);
    void *thread = PyEval_SaveThread();
    int error = kfuse_launch(chain, stream, arguments);
    PyEval_RestoreThread(thread);
    return PyLong_FromLongLong(error);
}

/* Return one of the functions above. Each has None as its `self`, since python.h does not declare that. */
object *kfuse_function(int index, object *none) {
    static method functions[] = {
        {"match", match, FAST_CALL, NULL}, {"pack", pack, FAST_CALL, NULL}, {"launch", launch, FAST_CALL, NULL}};
    return PyCFunction_NewEx(functions + index, none, NULL);
}
