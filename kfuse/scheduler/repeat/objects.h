/* The objects that a repeated launch goes through. */

#ifndef KFUSE_OBJECTS_H
#define KFUSE_OBJECTS_H

#include "../../executor/python.h"

/* In the order of `_load` in __init__.py. From `pointer` on, they are the descriptors of `__slots__`. */
extern struct known {
    object *none, *yes, *unusual_errors, *command, *event, *enter, *release, *accept, *advance;
    object *pointer, *offset, *allocation, *owner, *handle;
    object *scheduler, *number, *first, *commands, *following, *ends_a_stretch;
    object *pending, *is_due, *next_look, *prefix, *waits, *lock, *recordings, *dispatcher;
    object *(*get)(object *descriptor, object *of, object *class);
    int (*set)(object *descriptor, object *of, object *value);
} known __attribute__((visibility("hidden")));

/* Return one of an object's slots, which it keeps alive. A look-up by name would take twice as long. */
static inline object *slot(object *of, object *descriptor) {
    object *value = of ? known.get(descriptor, of, NULL) : NULL;
    Py_DecRef(value);
    return value;
}

/* Return the command of a call, or NULL if no binder takes it or there was an error. `call` is the grid, the block,
 * the shared bytes and the arguments. */
__attribute__((visibility("hidden"))) object *kfuse_bind(object *binders, object *owner, object *const *call);

#endif
