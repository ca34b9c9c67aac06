/* Keeps what is held apart for each stream, and the streams in CUDA's order.
 *
 * Any thread may have to submit a lane, and a per-thread stream has no name in other threads. So its held work goes to
 * a stream of our own, which an event bridges it to and back.
 */
#include "forwarder.h"

enum { TICKS_IN_A_PAUSE = 2, TICKS_IN_A_LONG_PAUSE = 30, TICKS_FOR_THE_HOST = 500, TICKS_FOR_A_KERNEL = 20000 };

atomic_bool has_several_threads;
atomic_uint calls_under_way;

static map lanes, capturing; /* the latter are the streams on which a capture has begun */
static lane *all, *active;   /* the latter have had work since they were last interrupted */
static lane *latest;
static word lane_count, captures;
static atomic_bool needs_attention, has_unseen_legacy_work;
static _Thread_local word own_thread;

static word this_thread(void) {
    static word threads;
    return own_thread ? own_thread : (own_thread = ++threads);
}

bool is_capturing(void) { return captures; }

lane *sole_holder(void) {
    lane *found = NULL;
    for (lane *each = active; each && settings & WAITS; each = each->next_active) {
        if (each->is_bridged || (each->count && (found || each->reach & VISIBLE))) return NULL;
        if (each->count) found = each;
    }
    return found && found->context == current_context() ? found : NULL;
}

static lane *add_lane(word stream, word key, context *in) {
    word owner = in->handle;
    if (stream > PER_THREAD_STREAM && (DRIVER(cuStreamGetCtx, stream, &owner) || owner != in->handle)) return NULL;
    lane *added = NEW(lane);
    *added = (lane){.id = ++lane_count, stream, in, stream, .gap = INTERRUPTED, .next = all};
    added->is_finite = settings & WAITS || stream == LEGACY_STREAM;
    if (stream == PER_THREAD_STREAM) added->thread = this_thread(), added->target = 0;
    put(&lanes, key, in->id, added);
    return all = added;
}

lane *find_lane(word stream) {
    context *in = captures ? NULL : current_context();
    word key = stream == PER_THREAD_STREAM ? 2 * this_thread() + 1 : stream; /* no handle is odd */
    lane *found = in ? get(&lanes, key, in->id) : NULL;
    return found || !in ? found : add_lane(stream, key, in);
}

static void order_after(const lane *on, word earlier, word later) {
    bool is_pushed = push_context(on->context);
    defer_error(DRIVER(cuEventRecord, on->bridge, earlier));
    defer_error(DRIVER(cuStreamWaitEvent, later, on->bridge, 0));
    pop_context(is_pushed);
}

bool bridge(lane *on) {
    if (!on->thread || on->is_bridged) return true;
    if (!on->bridge && DRIVER(cuEventCreate, &on->bridge, WITHOUT_TIMING)) return false;
    if (!on->target && DRIVER(cuStreamCreate, &on->target, 0)) return false;
    order_after(on, PER_THREAD_STREAM, on->target);
    return on->is_bridged = true;
}

void interrupt(lane *on, enum gap gap, const char *cause) {
    submit(on, cause);
    if (gap > on->gap) on->gap = gap;
    if (on->is_bridged && on->thread == this_thread())
        order_after(on, on->target, PER_THREAD_STREAM), on->is_bridged = false;
}

static void drop_idle_lanes(void) {
    for (lane **link = &active, *each; (each = *link);) {
        each->is_active = !each->context->is_gone && (each->gap != INTERRUPTED || each->is_bridged || each->early.size);
        if (each->is_active) link = &each->next_active;
        else *link = each->next_active;
    }
}

void interrupt_all(enum gap gap, const char *cause) {
    for (lane *each = active; each; each = each->next_active) interrupt(each, gap, cause);
    if (gap == INTERRUPTED) note_work(NULL, VISIBLE);
    drop_idle_lanes();
    needs_attention = active || gap != INTERRUPTED;
}

/* The legacy stream is in order with all others of its context. */
static void interrupt_related(const lane *on, enum gap gap) {
    if (active == on && !on->next_active) return;
    for (lane *each = active; each; each = each->next_active)
        if (each != on && each->context == on->context &&
            (each->stream == LEGACY_STREAM || on->stream == LEGACY_STREAM))
            interrupt(each, gap, "work that the legacy stream puts in order");
    drop_idle_lanes();
}

/* The legacy stream answers for the per-thread ones, which may have no lane. */
void note_unseen_work(word stream) {
    if (stream <= PER_THREAD_STREAM) atomic_store_explicit(&has_unseen_legacy_work, true, memory_order_relaxed);
}

static bool ends_by_itself(lane *each) {
    if (each->stream == LEGACY_STREAM && has_unseen_legacy_work) {
        has_unseen_legacy_work = has_several_contexts();
        each->is_finite = false;
    }
    return each->is_finite || (!each->thread && (each->is_finite = !is_busy(each)));
}

void look_at_legacy_stream(const lane *on) {
    lane *legacy = get(&lanes, LEGACY_STREAM, on->context->id);
    if (legacy && legacy != on) ends_by_itself(legacy);
}

void start_work(lane *on) {
    static word first_thread;
    interrupt_related(on, INTERRUPTED);
    if (!on->work) look_at_legacy_stream(on);
    if (!first_thread) first_thread = this_thread();
    if (this_thread() != first_thread) has_several_threads = true;
    if (!on->is_active) on->is_active = true, on->next_active = active, active = on;
    on->work++, latest = on;
    atomic_store_explicit(&needs_attention, true, memory_order_release);
}

void interrupt_stream(lane *on, enum gap gap, const char *cause) {
    if (!on || settings & WAITS) { /* there no timer would free a kernel that waits for another stream's */
        interrupt_all(gap, cause);
        return;
    }
    interrupt_related(on, gap);
    interrupt(on, gap, cause);
    if (gap == INTERRUPTED) note_work(NULL, VISIBLE);
    needs_attention = true;
}

lane *latest_lane(void) { return latest && latest->is_active ? latest : NULL; }

word time_of_the_oldest(void) {
    word oldest = UINT64_MAX;
    for (const lane *each = active; each; each = each->next_active) {
        const char *first = each->count ? each->held.data + each->head : each->early.size ? each->early.data : NULL;
        if (first && ((const entry *)first)->time < oldest) oldest = ((const entry *)first)->time;
    }
    return oldest;
}

void reconsider_all(void) {
    for (lane *each = active; each; each = each->next_active) reconsider(each);
}

/* Where plans are waited for, only what the host or another stream's kernel may be polling for goes, and late. */
static word patience_of(const lane *on) {
    if (on->early.size) return TICKS_FOR_A_KERNEL; /* its library may be compiling the next */
    if (!(settings & WAITS)) return TICKS_IN_A_PAUSE;
    if (on->reach & (WRITES_SHARED | BORDERS_SHARED)) return TICKS_FOR_THE_HOST;
    return lane_count > 1 ? TICKS_FOR_A_KERNEL : 0;
}

/* Holding costs nothing while the GPU has other work. */
bool submit_after_pauses(void) {
    bool is_holding = false;
    for (lane *each = active; each; each = each->next_active) {
        if (!(each->count || each->early.size) || !patience_of(each)) continue;
        each->quiet_ticks = each->work == each->work_at_last_tick ? each->quiet_ticks + 1 : 0;
        each->work_at_last_tick = each->work;
        if (each->quiet_ticks >= patience_of(each) && !is_busy(each))
            note_pause(each, each->quiet_ticks >= TICKS_IN_A_LONG_PAUSE);
        is_holding |= each->count || each->early.size;
    }
    return is_holding;
}

bool is_busy(const lane *on) {
    bool is_pushed = push_context(on->context), is_busy = DRIVER(cuStreamQuery, on->target) == NOT_READY;
    pop_context(is_pushed);
    return is_busy;
}

bool may_wait_for_the_gpu(const lane *on) {
    for (lane *each = all; each; each = each->next)
        if (each->id != on->id && each->context == on->context && !ends_by_itself(each)) return false;
    return true;
}

/* The legacy stream is busy while any blocking stream is, so doubting it in vain could keep every plan away. */
void doubt_lanes(void) {
    for (lane *each = all; each; each = each->next) each->is_finite &= each->stream == LEGACY_STREAM;
}

word all_scratch_bytes(const context *in) {
    word total = retired_bytes(in) + scratch_of_twins(in);
    for (lane *each = all; each; each = each->next) total += each->context == in ? each->scratch_bytes : 0;
    return total;
}

/* A thread that has ended would leave its lane bridged for good. */
void note_idle(const context *in) {
    for (lane *each = active; each; each = each->next_active)
        if (each->context == in && each->is_bridged && !each->count && !each->early.size)
            each->is_bridged = false, each->gap = INTERRUPTED;
    for (lane *each = all; each; each = each->next) each->is_finite |= each->context == in;
    drop_idle_lanes();
    if (!captures) free_retired(in);
}

static bool make_room(void) {
    bool has_freed = false;
    for (lane *each = all; each && !captures; each = each->next) {
        if (each->freed_bytes) submit(each, "a lack of memory"), has_freed = true;
        retire_scratch(each);
    }
    if (!captures) drop_twins_with_scratch();
    return (!captures && free_retired(NULL)) || has_freed;
}

static int pass_with_room(const call *called) {
    int result = pass(called);
    if (result != OUT_OF_MEMORY) return result;
    lock();
    bool has_freed = make_room();
    unlock();
    return has_freed ? pass(called) : result;
}

int pass_and_unlock(const call *called) {
    bool is_counted = settings & SKIPS_SYNCS;
    if (is_counted) calls_under_way++;
    unlock();
    int result = pass_with_room(called);
    if (is_counted) calls_under_way--;
    return result;
}

int on_unknown(const call *called, int variant) {
    (void)variant;
    if (!atomic_load_explicit(&needs_attention, memory_order_acquire) && !(settings & SKIPS_SYNCS))
        return with_deferred_error(pass_with_room(called));
    lock();
    interrupt_all(INTERRUPTED, name_of(called));
    return with_deferred_error(pass_and_unlock(called));
}

/* It is noted twice, since another thread may look at the stream in between. */
int pass_unseen(const call *called, word stream) {
    note_unseen_work(stream = stream_of(called, stream));
    int result = on_unknown(called, 0);
    note_unseen_work(stream);
    return result;
}

/* `position` is that of the argument with the stream. */
int on_stream_work(const call *called, int position) {
    if (!atomic_load_explicit(&needs_attention, memory_order_acquire)) return on_unknown(called, 0);
    lock();
    interrupt_stream(find_lane(stream_of(called, called->at[position])), INTERRUPTED, name_of(called));
    return with_deferred_error(pass_and_unlock(called));
}

/* For work that may wait for the host or another process. The variant is IS_A_CALLBACK, or the stream's place. */
int on_open_ended_work(const call *called, int variant) {
    int result = variant == IS_A_CALLBACK ? on_stream_work(called, 0) : on_unknown(called, 0);
    word stream = stream_of(called, called->at[variant == IS_A_CALLBACK ? 0 : variant]);
    lock();
    lane *on = settings && !result ? find_lane(stream) : NULL;
    if (on) on->is_finite = false;
    else note_unseen_work(stream);
    unlock();
    return result;
}

static void forget_if(const context *in, word stream) {
    drop_idle_lanes();
    for (lane **link = &all, *each; (each = *link);) {
        if (each->is_active || (in ? each->context != in : each->stream != stream)) {
            link = &each->next;
            continue;
        }
        *link = each->next, latest = latest == each ? NULL : latest;
        put(&lanes, each->thread ? 2 * each->thread + 1 : each->stream, each->context->id, NULL);
        retire_scratch(each);
        discard(&each->held), discard(&each->early);
        free(each);
    }
}

void forget_lanes(const context *in) { forget_if(in, 0); }

/* Its launches may all pass unseen, so this is the one chance to learn of it. */
int on_stream_start(const call *called, int variant) {
    int result = on_harmless(called, variant);
    if (!result && settings) lock(), find_lane(*(word *)called->at[0]), unlock();
    return result;
}

static void end_capture(word stream) {
    put(&capturing, stream, 0, NULL);
    if (captures) captures--, note_interest(-1);
}

int on_stream_end(const call *called, int variant) {
    (void)variant;
    lock();
    interrupt_all(INTERRUPTED, name_of(called));
    if (called->at[0] > PER_THREAD_STREAM) forget_if(NULL, called->at[0]);
    if (get(&capturing, called->at[0], 0)) end_capture(called->at[0]);
    return with_deferred_error(pass_and_unlock(called));
}

/* Nothing is held during a capture, which the timer's calls could break. `change` is 1 at its start, else -1. */
int on_capture(const call *called, int change) {
    enum { INVALIDATED = 901, UNJOINED = 904 };
    lock();
    interrupt_all(INTERRUPTED, name_of(called));
    captures += change > 0, note_interest(change > 0);
    int result = pass_and_unlock(called);
    bool has_ended = change > 0 ? result : !result || result == INVALIDATED || result == UNJOINED;
    lock();
    if (change > 0 && !result) put(&capturing, called->at[0], 0, &capturing);
    if (has_ended) end_capture(change > 0 ? 0 : called->at[0]);
    unlock();
    return with_deferred_error(result);
}
