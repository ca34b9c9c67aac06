/* Makes the command of a call from the table of an earlier one that was spelled alike. launch/binder.py writes those. */

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "objects.h"

/* What one value of a call must be, and where it goes in the record. The rows of a tuple's items follow its own. */
typedef struct {
    object *class, *function;
    enum { ITEMS, SETTING, REAL, SIGNED, UNSIGNED, BYTES, POINTER, ARRAY, VARIABLE, END } role;
    uint32_t offset, size;
    uint32_t handle; /* where that of its allocation goes, or 0 if the kernel does not use it */
} row;

typedef struct {
    object *configs;
    uint64_t record_size;
    row rows[];
} table;

typedef struct {
    const row *next;
    object *owner, *allocations;
    char *record;
} binding;

static bool put_integer(char *target, object *number, uint32_t size, bool is_signed) {
    if (!number) return false;
    long long value = PyLong_AsLongLong(number);
    long long high = size < 8 ? value >> (8 * size - is_signed) : value >> 63;
    memcpy(target, &value, size);
    return (high == 0 || (is_signed && high == -1)) && !(value == -1 && PyErr_Occurred());
}

static bool put_real(char *target, object *number, uint32_t size) {
    double wide = PyFloat_AsDouble(number);
    float narrow = (float)wide;
    memcpy(target, size == sizeof wide ? (void *)&wide : (void *)&narrow, size);
    return (size == sizeof wide || isfinite(narrow) || isinf(wide)) && !(wide == -1 && PyErr_Occurred());
}

static bool put_bytes(char *target, object *bytes, uint32_t size) {
    char *data;
    ptrdiff_t length;
    if (PyBytes_AsStringAndSize(bytes, &data, &length) || length != size) return false;
    memcpy(target, data, size);
    return true;
}

/* The owner must have been the last to use it. */
static bool put_allocation(binding *into, const row *own, object *allocation) {
    return !own->handle || (slot(allocation, known.owner) == into->owner &&
                            put_integer(into->record + own->handle, slot(allocation, known.handle), 8, true) &&
                            !PyList_Append(into->allocations, allocation));
}

/* Return false if a value does not fit the next row, or if there was an error. */
static bool put(binding *into, object *value) {
    const row *own = into->next++;
    char *target = into->record + own->offset;
    object *class = PyObject_Type(value);
    Py_DecRef(class);
    if (class != own->class) return false;
    if (own->role == SETTING) return true;
    if (own->role == ITEMS) {
        if (PyTuple_Size(value) != own->size) return false;
        for (uint32_t k = 0; k < own->size; k++)
            if (!put(into, PyTuple_GetItem(value, k))) return false;
        return true;
    }
    if (own->role == POINTER) {
        object *pointer = slot(value, known.pointer);
        return put_integer(target, slot(pointer, known.offset), 8, true) &&
               put_allocation(into, own, slot(pointer, known.allocation));
    }
    if (own->role < BYTES) {
        if (own->role == REAL ? put_real(target, value, own->size)
                              : put_integer(target, value, own->size, own->role == SIGNED))
            return true;
        if (PyErr_Occurred() && !PyErr_ExceptionMatches(known.unusual_errors)) return false;
        PyErr_Clear(); /* the function has the last word on unusual numbers */
    }
    object *result = PyObject_CallFunctionObjArgs(own->function, value, NULL);
    bool is_done = result && (own->role != ARRAY ? put_bytes(target, result, own->size)
                                                 : put_bytes(target, PyTuple_GetItem(result, 0), own->size) &&
                                                       put_allocation(into, own, PyTuple_GetItem(result, 1)));
    Py_DecRef(result);
    return is_done;
}

/* The rows of the arguments come first, and those of the grid last. */
static bool put_call(binding *into, object *const *call) {
    for (int k = 3; k >= 0; k--)
        if (!put(into, call[k])) return false;
    for (; into->next->role == VARIABLE; into->next++)
        if (!put_allocation(into, into->next, into->next->function)) return false;
    return true;
}

static object *command_of(const table *binder, object *owner, object *const *call) {
    object *record = PyBytes_FromStringAndSize(NULL, (ptrdiff_t)binder->record_size), *allocations = PyList_New(0);
    object *shape = NULL, *config = NULL, *command = NULL;
    if (record && allocations) {
        binding into = {binder->rows, owner, allocations, memset(PyBytes_AsString(record), 0, binder->record_size)};
        if (put_call(&into, call) && (shape = PyTuple_Pack(3, call[0], call[1], call[2])) &&
            (config = PyObject_GetItem(binder->configs, shape))) {
            memcpy(into.record, &config, sizeof config);
            command = PyType_GenericAlloc(known.command, 3);
        }
    }
    object *fields[] = {config, record, allocations};
    for (int k = 0; k < 3; k++) {
        if (command)
            PyTuple_SetItem(command, k, fields[k]); /* which takes the reference */
        else
            Py_DecRef(fields[k]);
    }
    Py_DecRef(shape);
    return command;
}

object *kfuse_bind(object *binders, object *owner, object *const *call) {
    for (ptrdiff_t k = 0; k < PyList_Size(binders); k++) {
        object *binder = PyList_GetItem(binders, k);
        Py_IncRef(binder); /* what it calls may change the list */
        object *command = command_of((const table *)PyBytes_AsString(PyTuple_GetItem(binder, 0)), owner, call);
        Py_DecRef(binder);
        if (command || (PyErr_Occurred() && !PyErr_ExceptionMatches(known.unusual_errors))) return command;
        PyErr_Clear();
    }
    return NULL;
}
