/* Makes the command of a call from the table of an earlier one that was spelled alike. binder.py writes the tables.
 *
 * It needs only these functions of Python's stable ABI, so it builds without Python's headers and for any version.
 */

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef struct object object;
typedef struct {
    const char *name;
    object *(*function)(object *self, object *const *arguments, ptrdiff_t count);
    int flags;
    const char *doc;
} method;
enum { FAST_CALL = 0x80, DESCRIPTOR_GET = 54 };

void Py_IncRef(object *), Py_DecRef(object *), PyErr_Clear(void);
int PyErr_ExceptionMatches(object *), PyList_Append(object *, object *);
int PyBytes_AsStringAndSize(object *, char **, ptrdiff_t *);
char *PyBytes_AsString(object *);
void *PyType_GetSlot(object *, int);
double PyFloat_AsDouble(object *);
long long PyLong_AsLongLong(object *);
ptrdiff_t PyList_Size(object *), PyTuple_Size(object *);
object *PyCFunction_NewEx(method *, object *, object *), *PyErr_Occurred(void);
object *PyBytes_FromStringAndSize(const char *, ptrdiff_t);
object *PyList_New(ptrdiff_t), *PyList_GetItem(object *, ptrdiff_t);
object *PyTuple_Pack(ptrdiff_t, ...), *PyTuple_GetItem(object *, ptrdiff_t);
object *PyObject_Type(object *), *PyObject_GetItem(object *, object *);
object *PyObject_CallFunctionObjArgs(object *, ...);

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

static struct {
    object *none, *unusual_errors, *new_tuple, *command, *pointer, *offset, *allocation, *owner, *handle;
} python;

static object *(*read_slot)(object *descriptor, object *of, object *class);

/* Return one of an object's `__slots__`, which it keeps alive. A look-up by name would take twice as long. */
static object *slot(object *of, object *descriptor) {
    object *value = of ? read_slot(descriptor, of, NULL) : NULL;
    Py_DecRef(value);
    return value;
}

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
    return !own->handle || (slot(allocation, python.owner) == into->owner &&
                            put_integer(into->record + own->handle, slot(allocation, python.handle), 8, true) &&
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
        object *pointer = slot(value, python.pointer);
        return put_integer(target, slot(pointer, python.offset), 8, true) &&
               put_allocation(into, own, slot(pointer, python.allocation));
    }
    if (own->role < BYTES) {
        if (own->role == REAL ? put_real(target, value, own->size)
                              : put_integer(target, value, own->size, own->role == SIGNED))
            return true;
        if (PyErr_Occurred() && !PyErr_ExceptionMatches(python.unusual_errors)) return false;
        PyErr_Clear(); /* the function has the last word on unusual numbers */
    }
    object *result = PyObject_CallFunctionObjArgs(own->function, value, NULL);
    bool is_done = result && (own->role != ARRAY ? put_bytes(target, result, own->size)
                                                 : put_bytes(target, PyTuple_GetItem(result, 0), own->size) &&
                                                       put_allocation(into, own, PyTuple_GetItem(result, 1)));
    Py_DecRef(result);
    return is_done;
}

/* `call` is the grid, the block, the shared bytes and the arguments. Their rows stand in the opposite order. */
static bool put_call(binding *into, object *const *call) {
    for (int k = 3; k >= 0; k--)
        if (!put(into, call[k])) return false;
    for (; into->next->role == VARIABLE; into->next++)
        if (!put_allocation(into, into->next, into->next->function)) return false;
    return true;
}

static object *command_of(const table *binder, object *owner, object *const *call) {
    object *record = PyBytes_FromStringAndSize(NULL, (ptrdiff_t)binder->record_size), *allocations = PyList_New(0);
    object *shape = NULL, *config = NULL, *fields = NULL, *command = NULL;
    if (record && allocations) {
        binding into = {binder->rows, owner, allocations, memset(PyBytes_AsString(record), 0, binder->record_size)};
        if (put_call(&into, call) && (shape = PyTuple_Pack(3, call[0], call[1], call[2])) &&
            (config = PyObject_GetItem(binder->configs, shape)) &&
            (fields = PyTuple_Pack(3, config, record, allocations))) {
            memcpy(into.record, &config, sizeof config);
            command = PyObject_CallFunctionObjArgs(python.new_tuple, python.command, fields, NULL);
        }
    }
    object *made[] = {record, allocations, shape, config, fields};
    for (size_t k = 0; k < sizeof made / sizeof *made; k++) Py_DecRef(made[k]);
    return command;
}

/* bind(binders, owner, grid, block, shared_bytes, arguments) */
static object *bind(object *self, object *const *given, ptrdiff_t count) {
    (void)self;
    for (ptrdiff_t k = 0; count == 6 && k < PyList_Size(given[0]); k++) {
        object *binder = PyList_GetItem(given[0], k);
        Py_IncRef(binder); /* what it calls may change the list */
        object *command = command_of((const table *)PyBytes_AsString(PyTuple_GetItem(binder, 0)), given[1], given + 2);
        Py_DecRef(binder);
        if (command) return command;
        if (PyErr_Occurred() && !PyErr_ExceptionMatches(python.unusual_errors)) return NULL;
        PyErr_Clear();
    }
    Py_IncRef(python.none);
    return python.none;
}

/* Return `bind` as a function of Python's, which is several times quicker to call than one of ctypes. */
object *kfuse_make_bind(object *constants) {
    static method definition = {"bind", bind, FAST_CALL, NULL};
    object *each[sizeof python / sizeof constants];
    for (size_t k = 0; k < sizeof each / sizeof *each; k++) each[k] = PyTuple_GetItem(constants, (ptrdiff_t)k);
    memcpy(&python, each, sizeof python);
    void *function = PyType_GetSlot(PyObject_Type(python.pointer), DESCRIPTOR_GET);
    memcpy(&read_slot, &function, sizeof function);
    return PyCFunction_NewEx(&definition, constants, NULL); /* which keeps them alive */
}
