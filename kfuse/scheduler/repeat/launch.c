/* A repeated launch, from the call to its event. */

#include <stdbool.h>
#include <string.h>

#include "objects.h"

struct known known;

/* Hold a command if `Dispatcher.accept` would do just that: it follows a known plan, and completes nothing. */
static bool hold(object *dispatcher, object *command, long long *number) {
    object *following = slot(slot(dispatcher, known.prefix), known.following);
    object *prefix = PyDict_GetItemWithError(following, PyTuple_GetItem(command, 0));
    if (!prefix || slot(prefix, known.ends_a_stretch) == known.yes) return false;
    if (slot(dispatcher, known.waits) != known.yes && !PyDict_Size(slot(prefix, known.following))) return false;
    object *pending = slot(dispatcher, known.pending), *commands = slot(pending, known.commands);
    *number = PyLong_AsLongLong(slot(pending, known.first)) + PyList_Size(commands);
    return (double)*number < PyFloat_AsDouble(slot(dispatcher, known.next_look)) && !PyList_Append(commands, command) &&
           !known.set(known.prefix, dispatcher, prefix);
}

/* Return the number of a call's command, or NULL. The lock is held. */
static object *accept(object *scheduler, object *binders, object *const *call) {
    if (PyDict_Size(slot(scheduler, known.recordings))) return NULL;
    object *command = kfuse_bind(binders, scheduler, call), *dispatcher = slot(scheduler, known.dispatcher);
    object *result = NULL;
    long long number;
    if (command && hold(dispatcher, command, &number))
        result = PyLong_FromLongLong(number);
    else if (command && !PyErr_Occurred())
        result = PyObject_CallMethodObjArgs(dispatcher, known.accept, command, NULL);
    Py_DecRef(command);
    return result;
}

static bool call_method(object *of, object *name, object *argument) {
    object *result = PyObject_CallMethodObjArgs(of, name, argument, NULL);
    Py_DecRef(result);
    return result;
}

/* launch(scheduler, binders, grid, block, shared_bytes, arguments) */
static object *launch(object *self, object *const *given, ptrdiff_t count) {
    (void)self, (void)count;
    object *scheduler = given[0], *lock = slot(scheduler, known.lock), *event = NULL, *error[3];
    if (!lock || !call_method(lock, known.enter, NULL)) return NULL;
    object *number = accept(scheduler, given[1], given + 2), *dispatcher = slot(scheduler, known.dispatcher);
    PyErr_Fetch(error, error + 1, error + 2);
    call_method(lock, known.release, NULL);
    PyErr_Restore(error[0], error[1], error[2]);

    if (!number && !error[0]) Py_IncRef(event = known.none);
    if (number && (slot(dispatcher, known.is_due) != known.yes || call_method(dispatcher, known.advance, lock)) &&
        (event = PyType_GenericAlloc(known.event, 0))) {
        known.set(known.scheduler, event, scheduler);
        known.set(known.number, event, number);
    }
    Py_DecRef(number);
    return event;
}

/* Return `launch` as a function of Python's, which is several times quicker to call than one of ctypes. */
object *kfuse_make_launch(object *constants) {
    static method definition = {"launch", launch, FAST_CALL, NULL};
    object *each[offsetof(struct known, get) / sizeof constants];
    for (size_t k = 0; k < sizeof each / sizeof *each; k++) each[k] = PyTuple_GetItem(constants, (ptrdiff_t)k);
    memcpy(&known, each, sizeof each);
    object *descriptor = PyObject_Type(known.pointer);
    void *get = PyType_GetSlot(descriptor, DESCRIPTOR_GET), *set = PyType_GetSlot(descriptor, DESCRIPTOR_SET);
    memcpy(&known.get, &get, sizeof get);
    memcpy(&known.set, &set, sizeof set);
    return PyCFunction_NewEx(&definition, constants, NULL); /* which keeps them alive */
}
