/* The kernels and variables that a program registers as it starts, and names by their addresses on the host. */

#define _XOPEN_SOURCE 700

#include <pthread.h>
#include <search.h>
#include <stdint.h>
#include <stdlib.h>

#include "runtime.h"

typedef struct {
    const void *fatbin;
    handle library; /* loaded at first use, for all devices */
} module;

typedef struct {
    uintptr_t address;
    module *module;
    const char *name;
    handle kernel;
} symbol;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *kernels, *variables; /* trees of symbols */

static int compare(const void *first, const void *second) {
    uintptr_t left = ((const symbol *)first)->address, right = ((const symbol *)second)->address;
    return (left > right) - (left < right);
}

/* Registration has no way to fail. */
static void *granted(void *memory) {
    if (!memory) abort();
    return memory;
}

/* An address that is known already was that of a shared library which has been closed since. */
static void add(void **tree, module *owner, const void *address, const char *name) {
    symbol *added = granted(malloc(sizeof *added));
    *added = (symbol){(uintptr_t)address, owner, name, NULL};
    pthread_mutex_lock(&lock);
    symbol *kept = *(symbol **)granted(tsearch(added, tree, compare));
    if (kept != added) {
        *kept = *added;
        free(added);
    }
    pthread_mutex_unlock(&lock);
}

/* Find a symbol, and load its module. The caller holds the lock. */
static int load(symbol **found, void **tree, const void *address, int if_unknown) {
    symbol **node = tfind(&(symbol){.address = (uintptr_t)address}, tree, compare);
    REQUIRE(node, if_unknown);
    module *owner = (*found = *node)->module;
    if (owner->library) return SUCCESS;
    return driver.cuLibraryLoadData(&owner->library, owner->fatbin, NULL, NULL, 0, NULL, NULL, 0);
}

int find_kernel(handle *kernel, const void *stub) {
    symbol *found = NULL;
    pthread_mutex_lock(&lock);
    int error = load(&found, &kernels, stub, INVALID_DEVICE_FUNCTION);
    if (!error && !found->kernel)
        error = driver.cuLibraryGetKernel(&found->kernel, found->module->library, found->name);
    if (!error) *kernel = found->kernel;
    pthread_mutex_unlock(&lock);
    return error;
}

/* Each device has its own copy, so the address is not kept. */
int find_variable(char **address, size_t *size, const void *shadow) {
    symbol *found = NULL;
    pthread_mutex_lock(&lock);
    int error = load(&found, &variables, shadow, INVALID_SYMBOL);
    pthread_mutex_unlock(&lock);
    return error ? error : driver.cuLibraryGetGlobal(address, size, found->module->library, found->name);
}

module *__cudaRegisterFatBinary(const void *fatbin) {
    module *added = granted(malloc(sizeof *added));
    *added = (module){fatbin, NULL};
    return added;
}

/* Both get more arguments, which say nothing that the driver does not know. */
void __cudaRegisterFunction(module *owner, const void *stub, const void *unused, const char *name) {
    (void)unused;
    add(&kernels, owner, stub, name);
}

void __cudaRegisterVar(module *owner, const void *shadow, const void *unused, const char *name) {
    (void)unused;
    add(&variables, owner, shadow, name);
}

void __cudaRegisterFatBinaryEnd(void) {}
char __cudaInitModule(void) { return true; }

/* This may come before the program's destructors, which may still launch. */
void __cudaUnregisterFatBinary(void) {}

CALL(cudaGetSymbolAddress, (char **address, const void *shadow),
     address ? find_variable(address, &(size_t){0}, shadow) : INVALID_VALUE)
CALL(cudaGetSymbolSize, (size_t *size, const void *shadow),
     size ? find_variable(&(char *){0}, size, shadow) : INVALID_VALUE)
