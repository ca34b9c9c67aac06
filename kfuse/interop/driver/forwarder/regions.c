/* `kfuse.fuse()`: what the program itself asks of the forwarder.
 *
 * A region's *opening* is its first launches. They are put off as they come, described or not, since only what follows
 * says whether their plan is to be waited for.
 */
#include "forwarder.h"

enum { OPENING_LAUNCHES = 48, RECALL_MICROSECONDS = 30000, LINES_IN_A_STEP = 256 };

static word still_to_put_off;
static bool is_awaited; /* the opening waits for its plan, whatever ends it */
static buffer answer;
static _Thread_local const char *(*locate)(void);
static atomic_int lines_wanted;

static bool may_be_seen(const entry *each, const context *in) {
    const kernel *of = kernel_with_id(each->shape.kernel);
    if (!of || of->is_described) return !may_hold(reach_of(each, in, 0));
    for (size_t k = 0; k < each->size / sizeof(word); k++) {
        const allocation *found = find_allocation(each->arguments[k]);
        if (found && found->is_shared) return true;
    }
    return false;
}

bool put_off(lane *on, const entry *each, bool is_complete) {
    if (!still_to_put_off--) {
        settings &= ~(unsigned)OPENING;
        reconsider_all();
        return false;
    }
    if (is_complete && !may_be_seen(each, on->context) && bridge(on)) {
        note_work(on, reach_of(each, on->context, 0));
        append(&on->early, each, size_of(each));
        wake_timer();
        return true;
    }
    submit(on, is_complete ? "a launch that cannot wait" : "a launch that cannot fuse");
    return false;
}

/* Collect the numbers of the kernels that are not described yet. Return how many entries are launches. */
static size_t list_undescribed(const buffer *entries, buffer *numbers) {
    size_t launches = 0;
    for (const entry *each = (const entry *)entries->data; (const char *)each < entries->data + entries->size;
         each = after(each)) {
        const kernel *of = kernel_with_id(each->shape.kernel);
        if (of && !of->is_described) append(numbers, FIELDS(of->id));
        launches += each->shape.kernel != FREE;
    }
    return launches;
}

bool starts_waiting(const lane *on) {
    buffer numbers = {0};
    bool waits = is_awaited && settings & FUSES && list_undescribed(&on->early, &numbers) > 1;
    if (waits && numbers.size) wait_for_descriptions((const word *)numbers.data, numbers.size / sizeof(word));
    discard(&numbers);
    return waits;
}

/* Plans from earlier runs come a few milliseconds after their kernels, when the host could be a hundred steps on. */
static void wait_for_old_plans(void) {
    static word recalled;
    if (recalled == kernel_count() || !is_started()) return;
    recalled = kernel_count();
    tell(RECALL, NULL, 0, NULL, 0);
    await_briefly(RECALLED, RECALL_MICROSECONDS);
}

/* Submit, and go on with other `flags`, or with the usual ones if there are none. Return a mark for `kfuse_report`. */
EXPORTED word kfuse_switch(unsigned flags, bool is_an_end) {
    start_once();
    if (is_reentered()) return 0;
    lock();
    is_awaited |= is_an_end;
    interrupt_all(INTERRUPTED, is_an_end ? NULL : "an inner region");
    forget_blocks(0, UINT64_MAX);
    switch_to(flags), check_afresh();
    is_awaited = false, still_to_put_off = OPENING_LAUNCHES;
    if (flags && settings & FUSES && !(settings & WAITS)) watch_afresh(), wait_for_old_plans();
    consider_the_pool();
    word its_mark = mark_accounts();
    unlock();
    return its_mark;
}

/* For launches that a queue would have deferred. */
EXPORTED void kfuse_await_opening(void) { lock(), is_awaited = true, unlock(); }

EXPORTED word kfuse_mark(void) {
    lock();
    word its_mark = mark_accounts();
    unlock();
    return its_mark;
}

/* What a kernel does through the pointer at an offset. If it only reads, nobody can tell that the host does not wait
 * for it, unless it prints, or the host shares memory with the GPU. */
EXPORTED int kfuse_use_of(word handle, word offset) {
    enum { ANY, ONLY_READS, NOT_KNOWN_YET };
    lock();
    context *in = settings & FUSES && !has_shared_memory ? current_context() : NULL;
    const kernel *of = in ? find_kernel(handle, in) : NULL;
    int use = !of || !of->has_layout ? ANY : !of->is_described ? NOT_KNOWN_YET : of->reach ? ANY : ONLY_READS;
    for (size_t k = 0; use == ONLY_READS && k < of->pointers.size / sizeof(pointer); k++) {
        const pointer *each = (const pointer *)of->pointers.data + k;
        if (each->offset == offset && each->is_written) use = ANY;
    }
    unlock();
    return use;
}

/* Submit, and copy any bytes to the host. Such a copy is needed only until a kernel's use of an array is known. So the
 * session is shown no gap, and plans the loop as it will be then. */
EXPORTED int kfuse_read_back(void *target, word source, word size, word stream) {
    lock();
    interrupt_stream(find_lane(stream), NO_GAP, "a copy to the host");
    note_work(NULL, VISIBLE);
    unlock();
    int result = size ? DRIVER(cuMemcpyDtoHAsync_v2, target, source, size, stream) : SUCCESS;
    return with_deferred_error(result || !size ? result : DRIVER(cuStreamSynchronize, stream));
}

void note_answer(const word *fields, size_t size) { answer.size = 0, append(&answer, fields, size); }

/* Give `take` the session's account of what ran between two marks. It gets nothing if the session is gone. */
EXPORTED void kfuse_report(word first, word last, void (*take)(const char *, size_t)) {
    lock();
    tell(REPORT, FIELDS(first, last), NULL, 0);
    await(ANSWER);
    buffer taken = answer;
    answer = (buffer){0};
    unlock();
    if (taken.size) take(taken.data, taken.size);
    discard(&taken);
}

/* `finder` returns the user's own file and line, for this thread's launches. */
EXPORTED void kfuse_locate_with(const char *(*finder)(void)) { locate = finder; }

void want_lines(void) { lines_wanted = LINES_IN_A_STEP; }

/* Another thread could hold Python's lock, and wait for one that this thread's library holds. */
const char *find_line(void) {
    if (lines_wanted <= 0 || !locate || has_several_threads || (settings & (REPORTS | IDLE)) != REPORTS) return NULL;
    lines_wanted--;
    return locate();
}
