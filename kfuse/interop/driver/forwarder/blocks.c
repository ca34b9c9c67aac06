/* The blocks that a program's own pool carves from its allocations, as far as it tells of them.
 *
 * Each life of a block is an allocation of its own, so a plan does not depend on which memory the pool hands out next,
 * and a block that comes back is a temporary. An entry means the lives that there were at its time.
 */
#include "forwarder.h"

static word clock_ticks, serials;
static buffer live;   /* by address */
static buffer graves; /* by the time of death, for as long as an older entry is held */

static void (*ask_the_pool)(void);
static bool is_pool_heard;
static word unanswered;

word stamp(void) { return ++clock_ticks; }

static allocation *new_block(word start, word size) {
    const allocation *whole = find_allocation(start);
    if (!whole || whole->is_shared || whole->is_freed || !size || size > whole->stop - start) return NULL;
    allocation *made = new_allocation(start, size);
    made->context = whole->context, made->serial = ++serials;
    return made;
}

/* The first to die since then that had the address. It may be older than anything that the pool has told of. */
static allocation *next_block_at(word address, word time) {
    size_t low = 0, high = COUNT_OF(graves);
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (ITEMS(graves)[middle]->died_at < time) low = middle + 1;
        else high = middle;
    }
    for (allocation **each = ITEMS(graves) + low; low < COUNT_OF(graves); low++, each++)
        if ((*each)->start <= address && address < (*each)->stop) return *each;
    size_t count = rank(&live, address);
    return count && address < ITEMS(live)[count - 1]->stop ? ITEMS(live)[count - 1] : NULL;
}

/* One that was lent later follows an array that another thread has given back, whose ends nobody knows. */
allocation *block_at(word address, word time) {
    allocation *found = time ? next_block_at(address, time) : NULL;
    return found && found->lent_at < time ? found : NULL;
}

static void forget_graves(word before) {
    size_t count = 0;
    while (count < COUNT_OF(graves) && ITEMS(graves)[count]->died_at < before) free(ITEMS(graves)[count++]);
    if (count) memmove(graves.data, ITEMS(graves) + count, graves.size -= count * sizeof(allocation *));
}

static bool overlaps_a_block(word start, word stop) {
    size_t count = rank(&live, stop - 1);
    return count && ITEMS(live)[count - 1]->stop > start;
}

void forget_blocks(word start, word stop) {
    while (overlaps_a_block(start, stop)) free(take_out(&live, rank(&live, stop - 1) - 1));
}

/* Another thread's calls of the pool go unseen, so what is known may turn out to be stale. */
static void clear(word start, word size) {
    if (!overlaps_a_block(start, start + size)) return;
    interrupt_all(INTERRUPTED, "another thread's use of the memory pool");
    forget_blocks(start, start + size);
}

EXPORTED void kfuse_lend(word start, word size) {
    if (!size || !(settings & FUSES) || is_reentered()) return;
    lock();
    clear(start, size);
    allocation *lent = new_block(start, size);
    if (lent) lent->lent_at = stamp(), put_in(&live, lent);
    unlock();
}

EXPORTED void kfuse_take_back(word start, word size) {
    if (!size || !(settings & FUSES) || is_reentered()) return;
    lock();
    size_t count = rank(&live, start);
    bool is_known = count && ITEMS(live)[count - 1]->start == start && ITEMS(live)[count - 1]->stop == start + size;
    if (!is_known) clear(start, size);
    allocation *dead = is_known ? take_out(&live, count - 1) : new_block(start, size);
    if (dead) {
        any_entry made = {.entry = {{FREE, .grid = {TO_A_POOL}}, sizeof(word), dead->died_at = stamp()}};
        made.entry.arguments[0] = start;
        append(&graves, &dead, sizeof dead);
        dispatch_return(&made.entry);
    }
    forget_graves(time_of_the_oldest());
    unlock();
}

/* Telling costs a pool more than a launch costs us, so it can stop. `ask` has it call `kfuse_wants_blocks` soon. */
EXPORTED void kfuse_ask_with(void (*ask)(void)) {
    lock();
    ask_the_pool = ask, is_pool_heard = true, unanswered = 0;
    unlock();
}

/* It may be unable to answer for a while. */
void consider_the_pool(void) {
    enum { LAUNCHES_BETWEEN_ASKING = 256 };
    if (ask_the_pool && is_pool_heard != may_fuse_soon() && !(unanswered++ % LAUNCHES_BETWEEN_ASKING)) ask_the_pool();
}

/* Return whether the pool is to tell from now on. */
EXPORTED bool kfuse_wants_blocks(void) {
    lock();
    bool is_wanted = may_fuse_soon();
    if (is_pool_heard != is_wanted) interrupt_all(NO_GAP, NULL), forget_blocks(0, UINT64_MAX);
    if (!is_pool_heard && is_wanted) put_off_burst();
    is_pool_heard = is_wanted, unanswered = 0;
    unlock();
    return is_wanted;
}

/* Any word may be an address, since the kernel may not have been described. */
void append_with_blocks(buffer *to, const entry *each) {
    append(to, each, size_of(each));
    size_t head = to->size;
    word count = 0;
    append(to, &count, sizeof count);
    for (size_t k = 0; k < each->size / sizeof(word); k++) {
        const allocation *found = block_at(each->arguments[k], each->time);
        if (found) append(to, FIELDS(found->serial, found->start, found->stop)), count++;
    }
    memcpy(to->data + head, &count, sizeof count);
}
