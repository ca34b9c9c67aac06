/* What the program sees: every function of the driver, by its symbol, through cuGetProcAddress, or after any dlopen. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "calls.h"

#define PARAMETERS                                                                                                     \
    word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, word k, word l, word m, word n,    \
        word o, word p, double x, double y
#define STUB(name, index)                                                                                              \
    int name(PARAMETERS) { return enter(&(call){index, {a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p}, {x, y}}); }

#define EIGHT(p) S(p##0) S(p##1) S(p##2) S(p##3) S(p##4) S(p##5) S(p##6) S(p##7)
#define SIXTY_FOUR(p) EIGHT(p##0) EIGHT(p##1) EIGHT(p##2) EIGHT(p##3) EIGHT(p##4) EIGHT(p##5) EIGHT(p##6) EIGHT(p##7)
#define EACH_SPARE SIXTY_FOUR(00) SIXTY_FOUR(01) /* numbered in octal */

enum { SPARES = 128 };

typedef int function(PARAMETERS);

static const char *const NAMES[EXPORTS] = {
#define X(name) #name,
#include "exports.h"
#undef X
};

const char *driver_path;

static word real[EXPORTS + SPARES];
static bool takes_per_thread[EXPORTS];
static atomic_bool is_loaded;

static void *real_dlopen(const char *, int);

static void load(void) {
    const char *path = driver_path ? driver_path : getenv("KFUSE_DRIVER");
    void *driver = path ? real_dlopen(path, RTLD_NOW) : NULL;
    for (int k = 0; driver && k < EXPORTS; k++) {
        real[k] = (word)dlsym(driver, NAMES[k]);
        takes_per_thread[k] = strstr(NAMES[k], "_pt");
    }
    dlerror(); /* an older driver lacks some, which is not the program's business */
    is_loaded = true;
}

__attribute__((noinline)) static int enter(const call *called) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!is_loaded) pthread_once(&once, load);
    rule its = called->index < EXPORTS ? RULES[called->index] : (rule){0};
    if (is_reentered() && its.handle != on_get_address) return pass(called); /* as when it has called `exit` */
    return (its.handle ? its.handle : on_unknown)(called, its.variant);
}

#define X(name) EXPORTED STUB(name, INDEX_##name)
#include "exports.h"
#undef X

#define S(number) static STUB(spare##number, EXPORTS + number)
EACH_SPARE
#undef S

static function *const STUBS[EXPORTS + SPARES] = {
#define X(name) name,
#include "exports.h"
#undef X
#define S(number) spare##number,
    EACH_SPARE
#undef S
};

int pass(const call *called) {
    const word *w = called->at;
    function *target = (function *)real[called->index];
    if (!target) return NOT_FOUND;
    return target(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11], w[12], w[13], w[14], w[15],
                  called->floats[0], called->floats[1]);
}

word real_function(int index) { return real[index]; }

const char *name_of(const call *called) {
    return called->index < EXPORTS ? NAMES[called->index] : "a new call of the driver";
}

bool is_per_thread(const call *called) { return takes_per_thread[called->index]; }

int on_harmless(const call *called, int variant) { return (void)variant, pass(called); }

/* The driver chooses the version, and the address that it answers with says which stub that is. A harmless call needs
 * none. */
int on_get_address(const call *called, int variant) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    word *address = (word *)called->at[1];
    int result = on_harmless(called, variant), k = 0;
    if (result || !address || !*address) return result;
    pthread_mutex_lock(&mutex);
    while (k < EXPORTS + SPARES && real[k] != *address && (k < EXPORTS || real[k])) k++;
    if (k < EXPORTS + SPARES && !real[k]) real[k] = *address;
    pthread_mutex_unlock(&mutex);
    if (k < EXPORTS && RULES[k].handle == on_harmless) return SUCCESS;
    *address = k < EXPORTS + SPARES ? (word)STUBS[k] : 0; /* a way around the forwarder would not be safe */
    return *address ? SUCCESS : NOT_FOUND;
}

typedef void *opener(const char *, int);

__attribute__((noinline)) static opener *next_dlopen(void) { return (opener *)(word)dlsym(RTLD_NEXT, "dlopen"); }

static void *real_dlopen(const char *path, int flags) { return next_dlopen()(path, flags); }

/* The driver has other names, such as libcuda.so and its path, and a caller who got past us by one would read memory
 * while launches are held. This must stay a tail call, since the loader searches the paths of dlopen's caller. */
EXPORTED void *dlopen(const char *path, int flags) {
    const char *slash = path ? strrchr(path, '/') : NULL, *name = slash ? slash + 1 : path;
    bool is_the_driver = name && !strncmp(name, "libcuda.so", strlen("libcuda.so"));
    return next_dlopen()(is_the_driver ? "libcuda.so.1" : path, flags);
}
