/* Modules and libraries, whose code goes to the session, and their variables. None of this submits. */
#include "forwarder.h"

#include <dlfcn.h>

static map modules, own_pools;
static _Thread_local buffer next_source;

/* What this thread's next modules are compiled from, as recompiling.py reads it, until it gives none. */
EXPORTED void kfuse_offer_source(const char *source, size_t size) {
    discard(&next_source), append(&next_source, source, size);
}

EXPORTED void kfuse_disown(word handle) {
    lock();
    module *found = find_module(handle);
    if (found) found->is_own = true;
    else put(&own_pools, handle, 0, &own_pools);
    unlock();
}

bool is_own_pool(word handle) { return get(&own_pools, handle, 0); }

module *find_module(word handle) {
    module *found = get(&modules, handle, 0);
    return found && !found->is_gone ? found : NULL;
}

/* Whether any option for the driver's assembler does more than ask for its log. */
static bool has_options(const call *called, int variant) {
    const unsigned FOR_LOGS = 1 << 2 | 1 << 3 | 1 << 4 | 1 << 5 | 1 << 6 | 1 << 12 | 1 << 13;
    bool is_ex = called->index == INDEX_cuModuleLoadDataEx;
    const unsigned *options = (const unsigned *)called->at[is_ex ? 3 : 2];
    for (unsigned count = is_ex || variant & IS_LIBRARY ? (unsigned)called->at[is_ex ? 2 : 4] : 0; count--;)
        if (options[count] >= 32 || !(FOR_LOGS >> options[count] & 1)) return true;
    return false;
}

/* The driver gets the code first, and as it is. */
int on_load(const call *called, int variant) {
    static word count;
    lock();
    int result = pass_and_unlock(called);
    if (result || !settings) return result;
    word source = called->at[1];
    Dl_info found = {0};
    if (!(variant & FROM_FILE)) dladdr((void *)source, &found);
    const char *origin = variant & FROM_FILE ? (const char *)source : found.dli_fname ? found.dli_fname : "";
    buffer data = {0};
    append(&data, origin, strlen(origin) + 1);
    append(&data, next_source.data, next_source.size);
    size_t head = data.size;
    if (variant & FROM_FILE) copy_file(&data, origin);
    else copy_image(&data, source, next_source.size);
    lock();
    module *loaded = NEW(module);
    *loaded = (module){++count, *(word *)called->at[0], variant & IS_LIBRARY, data.size > head, false, false};
    put(&modules, loaded->handle, 0, loaded);
    tell(MODULE, FIELDS(loaded->id, has_options(called, variant), next_source.size), data.data, data.size);
    if (next_source.size) need_session();
    unlock();
    discard(&data);
    return result;
}

int on_unload(const call *called, int variant) {
    (void)variant;
    lock();
    interrupt_all(INTERRUPTED, NULL);
    switch_overlays_off();
    module *unloaded = find_module(called->at[0]);
    if (unloaded) unloaded->is_gone = true, forget_allocations(NULL, unloaded);
    return pass_and_unlock(called);
}

/* A library's module in some context has the same code. */
int on_get_module(const call *called, int variant) {
    int result = on_harmless(called, variant);
    if (result || !settings) return result;
    lock();
    put(&modules, *(word *)called->at[0], 0, find_module(called->at[1]));
    unlock();
    return result;
}

word find_variable(const module *in, const char *name) {
    word start = 0, size = 0, is_managed = 0;
    if (in->is_library ? DRIVER(cuLibraryGetGlobal, &start, &size, in->handle, name)
                       : DRIVER(cuModuleGetGlobal_v2, &start, &size, in->handle, name))
        return 0;
    allocation *known = find_allocation(start);
    if (known && known->module == in && known->start == start) return start;
    DRIVER(cuPointerGetAttribute, &is_managed, IS_MANAGED, start);
    add_allocation(start, size, is_managed, in, name);
    return start;
}

/* The program may pass a variable's address as an argument, or copy to it. */
int on_get_variable(const call *called, int variant) {
    int result = on_harmless(called, variant);
    if (result || !settings) return result;
    lock();
    module *in = find_module(called->at[2]);
    allocation *known = called->at[0] ? find_allocation(*(word *)called->at[0]) : NULL;
    has_shared_memory |= called->index == INDEX_cuLibraryGetManaged;
    if (in && !(known && known->start == *(word *)called->at[0])) find_variable(in, (const char *)called->at[3]);
    unlock();
    return result;
}
