/* Calls of the driver as data: the number of a function, and its arguments as the registers and the stack had them.
 *
 * So one kind of stub serves every function. The upper half of a 32-bit argument is arbitrary.
 */
#ifndef KFUSE_CALLS_H
#define KFUSE_CALLS_H

#include <stdbool.h>

#include "containers.h"

enum {
#define X(name) INDEX_##name,
#include "exports.h"
#undef X
    EXPORTS
};

#define EXPORTED __attribute__((visibility("default")))

enum { SUCCESS, OUT_OF_MEMORY = 2, NOT_FOUND = 500, NOT_READY = 600 };
enum { LEGACY_STREAM = 1, PER_THREAD_STREAM = 2 };

typedef struct {
    int index;
    word at[16];
    double floats[2];
} call;

/* The real driver's file, unless KFUSE_DRIVER names it. */
extern const char *driver_path;

/* Make a call of the real driver. */
int pass(const call *);

#define WORDS(a, b, c, d, e, f, g, h, i, j, k, ...)                                                                    \
    {(word)(a), (word)(b), (word)(c), (word)(d), (word)(e), (word)(f),                                                 \
     (word)(g), (word)(h), (word)(i), (word)(j), (word)(k)}
#define DRIVER(name, ...) pass(&(call){INDEX_##name, WORDS(__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0), {0}})

/* Return the address of one of the real driver's functions. */
word real_function(int index);
const char *name_of(const call *);
/* Whether the function takes the default stream for the thread's own. */
bool is_per_thread(const call *);

/* Return the stream that an argument means. */
static inline word stream_of(const call *called, word given) {
    return given ? given : is_per_thread(called) ? PER_THREAD_STREAM : LEGACY_STREAM;
}

/* Whether this thread is in the forwarder already, as it can be in a signal's handler. */
bool is_reentered(void);

/* What answers a call. `variant` tells the functions apart that share one. */
typedef int handler(const call *, int variant);
typedef struct {
    handler *handle;
    int variant;
} rule;

/* A function without a rule is `on_unknown`'s. */
extern const rule RULES[EXPORTS];
handler on_unknown, on_harmless, on_get_address;

#endif
