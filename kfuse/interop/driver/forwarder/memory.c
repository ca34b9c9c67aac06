/* The address map: which allocation an address means, and who else can see it.
 *
 * Memory that is not listed, such as what the program maps by itself, may have aliases, and nothing on it is held.
 */
#include "forwarder.h"

enum { ALIGNMENT = 256, SYNC_MEMOPS = 6, MOST_FREED_BYTES = 256 << 20 };

bool has_shared_memory;
word exports;

static buffer sorted;
#define ALLOCATIONS ITEMS(sorted)
#define ALLOCATION_COUNT COUNT_OF(sorted)

allocation *new_allocation(word start, word size) {
    word base = start & -(word)ALIGNMENT; /* plans count on that */
    allocation made = {
        {base, (int64_t)(start + size - base), .is_exposed = true}, .start = start, .stop = start + size};
    return duplicate(&made, sizeof made);
}

size_t rank(const buffer *list, word address) {
    size_t low = 0, high = COUNT_OF(*list);
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (ITEMS(*list)[middle]->start <= address) low = middle + 1;
        else high = middle;
    }
    return low;
}

void put_in(buffer *list, allocation *added) {
    size_t k = rank(list, added->start);
    extend(list, sizeof added);
    memmove(ITEMS(*list) + k + 1, ITEMS(*list) + k, list->size - (k + 1) * sizeof added);
    ITEMS(*list)[k] = added;
}

allocation *take_out(buffer *list, size_t k) {
    allocation *taken = ITEMS(*list)[k];
    list->size -= sizeof taken;
    memmove(ITEMS(*list) + k, ITEMS(*list) + k + 1, list->size - k * sizeof taken);
    return taken;
}

allocation *find_allocation(word address) {
    size_t count = rank(&sorted, address);
    return count && address <= ALLOCATIONS[count - 1]->stop ? ALLOCATIONS[count - 1] : NULL;
}

allocation *find_neighbour(word address) {
    size_t count = rank(&sorted, address);
    if (count > 1 && ALLOCATIONS[count - 2]->stop == address) return ALLOCATIONS[count - 2];
    return count < ALLOCATION_COUNT && ALLOCATIONS[count]->start - address < ALIGNMENT ? ALLOCATIONS[count] : NULL;
}

static void remove_at(size_t k) {
    allocation *removed = take_out(&sorted, k);
    if (is_started()) tell(FREED, FIELDS(removed->start), NULL, 0);
    forget_blocks(removed->start, removed->stop);
    free(removed);
}

static void announce(const allocation *each, const char *name) {
    word context = each->context ? each->context->id : 0, module = each->module ? each->module->id : 0;
    if (is_started() || *name)
        tell(ALLOCATION, FIELDS(each->start, each->stop, each->is_shared, context, module), name, strlen(name));
}

void announce_allocations(void) {
    for (size_t k = 0; k < ALLOCATION_COUNT; k++) announce(ALLOCATIONS[k], "");
}

void add_allocation(word start, word size, bool is_shared, const module *owner, const char *name) {
    has_shared_memory |= is_shared;
    if (!size) return;
    size_t k = rank(&sorted, start + size - 1);
    while (k && ALLOCATIONS[k - 1]->stop > start) remove_at(--k); /* freed in a way that went unseen */
    allocation *added = new_allocation(start, size);
    added->context = current_context(), added->module = owner, added->is_shared = is_shared;
    put_in(&sorted, added);
    announce(added, name);
}

void forget_allocation(word start) {
    size_t count = rank(&sorted, start);
    if (count && ALLOCATIONS[count - 1]->start == start) remove_at(count - 1);
}

void forget_allocations(const context *in, const module *of) {
    for (size_t k = ALLOCATION_COUNT; k--;)
        if (in ? ALLOCATIONS[k]->context == in : ALLOCATIONS[k]->module == of) remove_at(k);
}

/* A pool may be on the host, or managed. */
static bool is_private(word address) {
    enum { MEMORY_TYPE = 2 };
    word type = 0, is_managed = 0;
    return !DRIVER(cuPointerGetAttribute, &type, MEMORY_TYPE, address) && type == DEVICE &&
           !DRIVER(cuPointerGetAttribute, &is_managed, IS_MANAGED, address) && !is_managed;
}

/* Memory that comes early does no harm, so this need not submit. */
int on_allocate(const call *called, int kind) {
    const word *at = called->at;
    if (!settings) return on_unknown(called, 0);
    lock();
    if (kind == OTHER_POOL_MEMORY && is_own_pool(at[2])) return unlock(), on_unknown(called, 0);
    if (kind == OTHER_POOL_MEMORY) kind = POOL_MEMORY;
    if (kind == POOL_MEMORY && !sole_holder())
        interrupt_all(INTERRUPTED, name_of(called)); /* it may bring waits along */
    int result = pass_and_unlock(called);
    if (result) return result;
    word start = kind == REGISTERED_MEMORY ? at[0] : *(word *)at[0];
    word size = kind == PITCHED_MEMORY ? *(word *)at[1] * at[3] : at[1];
    lock();
    if (kind != POOL_MEMORY) add_allocation(start, size, kind >= SHARED_MEMORY, NULL, "");
    else if (size && !is_capturing()) add_allocation(start, size, !is_private(start), NULL, "");
    unlock();
    return result;
}

/* Where plans are waited for, a free is held behind the launches, which makes a temporary of what they left there.
 * It is also a wait, so nobody must be able to tell that it was none. */
static bool hold_free(word address, word stream) {
    lane *holder = sole_holder();
    allocation *freed = find_allocation(address);
    if (!holder || (stream ? stream != holder->stream : has_visible_work())) return false;
    if (!freed || freed->start != address || freed->is_shared || freed->module || freed->is_freed) return false;
    if (!stream) put_off_wait(holder, true);
    hold_free_of(holder, freed, stream);
    if (holder->freed_bytes > MOST_FREED_BYTES) submit(holder, "freed memory piling up");
    return true;
}

void hold_free_of(lane *on, allocation *freed, bool is_async) {
    any_entry made = {.entry = {{FREE, .grid = {is_async ? IN_ORDER : AT_ONCE}}, sizeof(word), stamp()}};
    made.entry.arguments[0] = freed->start;
    freed->is_freed = true, on->freed_bytes += freed->stop - freed->start;
    hold(on, &made.entry);
}

int on_free(const call *called, int variant) {
    word address = called->at[0];
    if (!settings || !address) return on_unknown(called, 0);
    lock();
    if (variant != FREES_HOST_MEMORY &&
        hold_free(address, variant == IS_ASYNC ? stream_of(called, called->at[1]) : 0)) {
        unlock();
        return with_deferred_error(SUCCESS);
    }
    interrupt_all(INTERRUPTED, name_of(called));
    allocation *freed = find_allocation(address);
    if (freed && !freed->module)
        forget_allocation(address); /* first, since another thread may get the address at once */
    return with_deferred_error(pass_and_unlock(called));
}

/* `position` is that of the argument with the address. SYNC_MEMOPS is what a network card's library asks for. */
int on_export(const call *called, int position) {
    bool is_attribute = called->index == INDEX_cuPointerSetAttribute;
    if (!settings || (is_attribute && (int)called->at[1] != SYNC_MEMOPS)) return on_unknown(called, 0);
    lock();
    interrupt_all(INTERRUPTED, name_of(called));
    allocation *exported = position ? find_allocation(called->at[position]) : NULL;
    exports++, has_shared_memory = true;
    if (exported && !exported->is_shared) exported->is_shared = true, announce(exported, "");
    return with_deferred_error(pass_and_unlock(called));
}

/* Only a free that is held would change the answer. `position` is that of the argument with the address. */
int on_address_query(const call *called, int position) {
    if (!settings) return on_unknown(called, 0);
    lock();
    const allocation *found = find_allocation(called->at[position]);
    bool is_freed = found && found->is_freed;
    unlock();
    return (is_freed ? on_unknown : on_harmless)(called, 0);
}

/* Scratch counts as free, since the program gets it when it asks. */
int on_memory_info(const call *called, int variant) {
    int result = on_unknown(called, variant);
    if (result || !settings || !called->at[0]) return result;
    lock();
    *(word *)called->at[0] += all_scratch_bytes(current_context());
    unlock();
    return result;
}
