/* Contexts. Their records are never freed, so a new one at an old handle is never taken for the old. */
#include "forwarder.h"

enum {
    MULTIPROCESSORS = 16,
    THREADS_PER_MULTIPROCESSOR = 39,
    MAJOR = 75,
    MINOR = 76,
    PAGEABLE_MEMORY_ACCESS = 88,
    MOST_SHARED_BYTES = 97
};

atomic_uint newest_capability;

static context *live;
static map all_contexts;

static word attribute(int device, int number) {
    int value = 0;
    DRIVER(cuDeviceGetAttribute, &value, number, device);
    return (word)value;
}

static context *add_context(word handle) {
    static word count;
    int device, version = 0;
    char name[256] = "";
    if (DRIVER(cuCtxGetDevice, &device)) return NULL;
    DRIVER(cuDriverGetVersion, &version);
    DRIVER(cuDeviceGetName, name, sizeof name - 1, device);
    context *added = NEW(context);
    *added = (context){
        ++count, handle, device, false, attribute(device, PAGEABLE_MEMORY_ACCESS), {NEW(node), NEW(node)}, live};
    word capability = 10 * attribute(device, MAJOR) + attribute(device, MINOR);
    word threads = attribute(device, MULTIPROCESSORS) * attribute(device, THREADS_PER_MULTIPROCESSOR);
    tell(CONTEXT, FIELDS(added->id, capability, attribute(device, MOST_SHARED_BYTES), threads, (word)version), name,
         strlen(name));
    if (capability > newest_capability) newest_capability = (unsigned)capability;
    put(&all_contexts, added->id, 0, added);
    end_at_exit();
    return live = added;
}

/* Every launch asks this, so it goes the short way. */
static word current_handle(void) {
    word handle = 0, get = real_function(INDEX_cuCtxGetCurrent);
    return get && !((int (*)(word *))get)(&handle) ? handle : 0;
}

context *current_context(void) {
    word handle = current_handle();
    if (!handle) return NULL;
    for (context *each = live; each; each = each->next)
        if (each->handle == handle) return each;
    return add_context(handle);
}

context *context_with_id(word id) { return get(&all_contexts, id, 0); }

bool has_several_contexts(void) { return live && live->next; }

bool push_context(const context *wanted) {
    return current_handle() != wanted->handle && !DRIVER(cuCtxPushCurrent_v2, wanted->handle);
}

void pop_context(bool is_pushed) {
    if (is_pushed) DRIVER(cuCtxPopCurrent_v2, &(word){0});
}

/* Forgetting a context that lives on costs only the chance to fuse on its memory. */
int on_context_end(const call *called, int ending) {
    lock();
    interrupt_all(INTERRUPTED, NULL);
    end_timings();
    switch_overlays_off();
    unlock();
    int result = pass(called), device = (int)called->at[0], is_active = 0;
    if (result) return result;
    if (ending == RELEASE) DRIVER(cuDevicePrimaryCtxGetState, device, &(unsigned){0}, &is_active);
    lock();
    interrupt_all(INTERRUPTED, NULL); /* what other threads have launched meanwhile */
    for (context **link = &live, *each; !is_active && (each = *link);) {
        each->is_gone = ending == DESTRUCTION ? each->handle == called->at[0] : each->device == device;
        if (each->is_gone) forget_lanes(each), forget_allocations(each, NULL), *link = each->next;
        else link = &each->next;
    }
    unlock();
    return result;
}
