/* Decides when a lane's entries go out, as the scheduler's dispatcher does for a queue.
 *
 * An entry is held only while it follows a known plan, and the session is shown bursts of entries to find more. Where
 * plans are waited for, all are held, and the session is asked about those that no known plan is right for.
 */
#include "forwarder.h"

enum { MOST_HELD = 4096, MOST_MISSES = 64, SHORTEST_PAUSE = 64, LONGEST_PAUSE = 16384 };
enum { PAUSES_IN_A_HABIT = 3, ARRIVALS_BETWEEN_TRIES = 256 };
enum { CHECKED_IN_A_ROW = 1024, LAUNCHES_BETWEEN_CHECKS = 16384 };

double planning_seconds;

static word holds, accounts, launches_since_a_check;
static bool has_run_opaque_work;
static buffer schedule;

/* Whether fusion is on goes apart from the accounts, since a graph's are composed once for all its launches. */
void note_account(void) {
    static word fuses;
    accounts++, need_session();
    if (fuses != (settings & FUSES)) tell(SWITCHED, FIELDS(fuses = settings & FUSES), NULL, 0);
}

word mark_accounts(void) {
    static word marked;
    accounts += is_cut(); /* so that a region asks for its report, and warns that there is none */
    if (marked != accounts) tell(MARKED, FIELDS(marked = accounts, launch_count()), NULL, 0);
    return marked;
}

void account_for(const lane *on, const shape *its, unsigned reach) {
    if (on->account) compose(on->account, WRITTEN, FIELDS(on->context->id, reach), its, sizeof *its);
    else if (settings & REPORTS) note_account(), tell(WRITTEN, FIELDS(on->context->id, reach), its, sizeof *its);
}

static const entry *first_of(const lane *on) { return (const entry *)(on->held.data + on->head); }

/* The driver refuses a launch from a region's opening only now, if its kernel requires another block size. */
static void run_late(const lane *on, const entry *each, unsigned reach) {
    int result = run_as_written(each, on->target);
    if (result) defer_error(result);
    else if (each->shape.kernel != FREE) account_for(on, &each->shape, reach);
}

/* Let go of the first entries, and run those of them that a plan has not: all, or only the frees. */
static void retire(lane *on, size_t count, bool have_run) {
    for (; count; count--, on->count--) {
        const entry *each = first_of(on);
        if (!have_run || each->shape.kernel == FREE) run_late(on, each, 0);
        on->head += size_of(each);
    }
    if (!on->count) on->reach = 0, on->freed_bytes = 0;
    if (2 * on->head >= on->held.size) {
        memmove(on->held.data, on->held.data + on->head, on->held.size -= on->head);
        on->head = 0;
    }
}

/* Return the node that the held entries lead to, and through `depth` how many do. */
static node *walk(const lane *on, size_t *depth) {
    node *at = root_of(on), *next;
    const entry *each = first_of(on);
    for (*depth = 0; *depth < on->count && (next = child_of(at, &each->shape)); ++*depth) at = next, each = after(each);
    return at;
}

void note_schedule(const word *fields, size_t size) { schedule.size = 0, append(&schedule, fields, size); }

static bool await_schedule(void) {
    double begun = now();
    need_session();
    bool is_answered = await(SCHEDULE);
    planning_seconds += now() - begun;
    return is_answered;
}

void wait_for_descriptions(const word *kernels, size_t count) {
    tell(QUESTION, NULL, 0, kernels, count * sizeof *kernels);
    await_schedule();
}

/* The answer is pairs of a number of entries and their plan. */
static void run_as_scheduled(lane *on, bool is_flush) {
    if (has_timed_events() && !on->account)
        DRIVER(cuStreamSynchronize, on->target); /* all of the wait is taken off their times */
    need_session();
    tell_of(BATCH, FIELDS(on->context->id, is_flush, launch_count()), first_of(on), on->count);
    if (!await_schedule()) return;
    for (const word *part = (const word *)schedule.data; (const char *)part < schedule.data + schedule.size; part += 2)
        retire(on, part[0], part[1] && run_plan(on, plan_with_id(part[1])));
}

/* Holding in vain costs time, so after many misses in a row nothing is held for a while. */
static void note_miss(lane *on) {
    if (++on->misses < MOST_MISSES) return;
    on->pause = !on->pause ? SHORTEST_PAUSE : on->pause < LONGEST_PAUSE ? 2 * on->pause : on->pause;
    on->misses = 0, on->resumes_at = on->work + on->pause;
    retire(on, on->count, false);
}

/* Run what has a plan by that, and what can have none as written. Without `is_flush`, keep what may still get one. */
static void advance(lane *on, bool is_flush) {
    bool is_pushed = push_context(on->context), has_missed = false;
    for (on->node = NULL; on->count && settings & FUSES;) {
        size_t depth, ran = 0;
        node *end = walk(on, &depth);
        bool is_whole = depth == on->count, may_grow = is_whole && !is_flush, waits = settings & WAITS;
        if (may_grow) ran = run_a_plan_of(on, end, waits || end->live_below);
        if (may_grow && !ran && (waits || end->live_below) && on->count < MOST_HELD) {
            on->node = end;
            break;
        }
        for (node *at = may_grow ? end->parent : end; at && !ran; at = at->parent)
            ran = run_a_plan_of(on, at, waits && !(is_flush && is_whole && at == end));
        if (ran) {
            retire(on, ran, true);
            on->misses = on->pause = 0;
        } else if (waits) {
            if (!is_flush && on->count < MOST_HELD) break;
            run_as_scheduled(on, is_flush);
        } else {
            retire(on, 1, false); /* the others may be a loop from another place in its step */
            if (depth && !has_missed) note_miss(on);
            has_missed = is_flush && (has_missed || depth);
        }
    }
    if (!(settings & FUSES)) retire(on, on->count, false);
    pop_context(is_pushed);
}

void submit(lane *on, const char *cause) {
    if (!on->count && !on->early.size) return;
    if (cause && settings & REPORTS) note_account(), tell(BLAMED, NULL, 0, cause, strlen(cause));
    bool waits = on->early.size && starts_waiting(on);
    if (waits && settings) settings |= WAITS;
    reconsider(on);
    advance(on, true);
    if (waits) settings &= ~(unsigned)WAITS;
}

/* A pause that does not recur at its node may be the operating system's, or a garbage collection. Submitting would
 * then spoil a whole stretch, and showing the gap would have the pieces planned. */
void note_pause(lane *on, bool is_long) {
    if (on->node && !on->has_paused) on->node->pauses++;
    on->has_paused = true;
    bool is_a_habit = !on->node || on->node->pauses >= PAUSES_IN_A_HABIT;
    if (is_a_habit || is_long) submit(on, "a pause of the host");
    if (is_a_habit) on->gap = INTERRUPTED;
}

void hold(lane *on, const entry *each) {
    node *at = on->count ? on->node : root_of(on), *next = at ? child_of(at, &each->shape) : NULL;
    if (!on->count++) {
        on->first_hold = ++holds, on->held_since = has_trials() ? now() : 0;
        wake_timer();
    }
    if (settings & WAITS && each->shape.kernel != FREE) on->reach |= reach_of(each, on->context, holds);
    if (on->reach & (WRITES_SHARED | BORDERS_SHARED)) wake_timer();
    append(&on->held, each, size_of(each));
    if (at && !on->has_paused) at->pauses = 0;
    on->node = next, on->has_paused = false;
    if (settings & WAITS ? on->count >= MOST_HELD || (next && next->live_stretches)
                         : !next || next->live_stretches || !next->live_below)
        advance(on, false);
    else if (next && next->pauses >= PAUSES_IN_A_HABIT && ++next->arrivals % ARRIVALS_BETWEEN_TRIES)
        note_pause(on, true);
}

bool may_use(const lane *on, const allocation *used) {
    return on->reach & (ROAMS | MAY_STRAY) || used->last_hold >= on->first_hold;
}

/* With a thread for each GPU, an opaque kernel may wait for another thread's, which submitting under the lock could
 * keep from being launched. */
static bool wants(lane *on, const entry *each) {
    if (!(settings & FUSES) || (has_run_opaque_work && has_several_threads && has_several_contexts())) return false;
    return on->count || settings & WAITS || (on->work > on->resumes_at && child_of(root_of(on), &each->shape));
}

/* Now and then, so that the report can say where the GPU's time went. */
static timing *sample(lane *on, const entry *each) {
    kernel *of = settings & REPORTS ? kernel_with_id(each->shape.kernel) : NULL;
    word count = of ? ++of->launches : 0;
    return count > 1 && !(count & (count - 1)) ? start_timing(on->context, on->stream, TIMED_KERNEL, of->id, 0) : NULL;
}

void check_afresh(void) { launches_since_a_check = 0; }

/* Looking up addresses is the dearest part of noting a launch. So where only the report could use them, that is done
 * now and then, and always for a kernel that it has found an obstacle for. Any other entry may reach anywhere. */
static unsigned reach_if_needed(const lane *on, const entry *each, bool is_wanted) {
    kernel *of = kernel_with_id(each->shape.kernel);
    bool is_due = launches_since_a_check++ % LAUNCHES_BETWEEN_CHECKS < CHECKED_IN_A_ROW;
    bool is_reported = settings & REPORTS && (is_due || !of || of->has_met_an_obstacle);
    if (!is_wanted && !is_reported && !(settings & SKIPS_SYNCS)) return VISIBLE | OPAQUE;
    unsigned reach = reach_of(each, on->context, holds);
    if (of && of->is_described && reach & (UNLISTED | WRITES_SHARED)) of->has_met_an_obstacle = true;
    return reach;
}

/* Unless a launch is known to be valid, only the driver's answer says whether it belongs in the report. */
static int pass_on_account(const call *called, lane *on, const entry *each, bool is_valid, unsigned reach) {
    if (!(settings & REPORTS)) return pass_and_unlock(called);
    timing *timed = sample(on, each);
    if (is_valid && !timed) return account_for(on, &each->shape, reach), pass_and_unlock(called);
    lane copy = {.context = on->context}; /* another thread may destroy the stream meanwhile */
    int result = pass_and_unlock(called);
    lock();
    if (timed) mark(timed), end_timing(timed);
    if (!result) account_for(&copy, &each->shape, reach);
    unlock();
    return result;
}

void dispatch_return(const entry *each) {
    lane *on = latest_lane();
    if (!on) return;
    if (on->early.size) {
        append(&on->early, each, size_of(each));
        return;
    }
    show_entry(on, each, false);
    if (on->count) hold(on, each);
}

/* Their kernels may have been described meanwhile, and then an entry has the addresses of its variables. */
void reconsider(lane *on) {
    if (!on->early.size) return;
    buffer early = on->early;
    bool is_pushed = push_context(on->context);
    on->early = (buffer){0};
    for (const entry *next = (const entry *)early.data; (const char *)next < early.data + early.size;
         next = after(next)) {
        any_entry made;
        entry *each = memcpy(&made, next, size_of(next));
        const kernel *of = kernel_with_id(each->shape.kernel);
        if (of && of->has_layout) add_variables(&made, of);
        bool is_free = each->shape.kernel == FREE;
        unsigned reach = is_free ? 0 : reach_of(each, on->context, holds);
        bool is_held = is_free ? on->count : wants(on, each) && may_hold(reach);
        if (!is_held) advance(on, true);
        show_entry(on, each, is_held);
        if (is_held) hold(on, each);
        else if (!is_free) run_late(on, each, reach);
        on->is_finite &= !(reach & OPAQUE);
    }
    pop_context(is_pushed);
    discard(&early);
}

int dispatch(const call *called, lane *on, entry *each, bool is_complete, const char *line) {
    start_work(on);
    consider_the_pool();
    each->time = stamp();
    if (line) tell(LINE, FIELDS(each->time), line, strlen(line));
    if (settings & OPENING && put_off(on, each, is_complete)) return unlock(), with_deferred_error(SUCCESS);
    bool is_wanted = is_complete && wants(on, each);
    unsigned reach = is_complete ? reach_if_needed(on, each, is_wanted) : VISIBLE | OPAQUE;
    note_work(on, reach);
    if (is_wanted && may_hold(reach) && bridge(on)) {
        show_entry(on, each, true);
        hold(on, each);
        unlock();
        return with_deferred_error(SUCCESS);
    }
    const kernel *of = kernel_with_id(each->shape.kernel);
    has_run_opaque_work |= !is_complete || (of && of->reach & OPAQUE);
    bool is_valid = is_complete && (!of || of->is_described); /* a description may require a block size */
    on->is_finite &= is_valid && !(of && of->reach & OPAQUE);
    interrupt(on, NO_GAP, reach & OPAQUE ? "a launch that cannot fuse" : "a launch on memory that the host shares");
    if (is_complete) show_entry(on, each, false);
    else show_entry(on, &(entry){each->shape, 0, each->time}, false), on->gap = INTERRUPTED;
    return with_deferred_error(pass_on_account(called, on, each, is_valid, reach));
}
