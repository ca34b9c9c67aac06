/* Fused twins of the program's CUDA graphs.
 *
 * A graph is cloned when it is instantiated. At its first launch the session is shown the clone's chains of nodes, and
 * when their plans are there, each run of entries that may be held is replaced by what a lane submits for it. A graph
 * that cannot be cloned may get an overlay instead.
 */
#include "forwarder.h"

#include <sched.h>

enum { NON_BLOCKING = 1, TIMED_LAUNCHES = 8 };
enum verdict { UNSEEN, UNDECIDED, TRY, KEEP, DROP };

typedef struct graph {
    word id, instance, clone, twin, flags, stream, exports, launches;
    word last_launch; /* an event behind the twin's */
    context *context;
    overlay *overlay; /* with one, the clone is its stand-in, and the twin is the instance */
    enum verdict verdict;
    bool has_run;       /* as a queue's own graph has before any update */
    buffer accounts[2]; /* what the report is told of a launch of the original, and of the twin */
    lane *builders;     /* which own the twin's scratch */
    struct graph *next;
} graph;

static map by_handle, by_id;
static graph *all;
static atomic_uint launches_under_way;

/* A graph whose nodes are never shown counts as one launch. Its grid says why. */
static void account_as_a_whole(graph *of, int error_of_cloning, bool is_updated) {
    shape whole = {WHOLE_GRAPH, {(uint32_t)error_of_cloning, is_updated}, {0}, 0};
    account_for(&(lane){.context = of->context, .account = of->accounts}, &whole, 0);
}

static void show(graph *shown) {
    any_entry made;
    buffer chains = chains_of(shown->clone), entries = {0};
    shown->verdict = UNDECIDED;
    for (size_t k = 0; k < chains.size / sizeof(word); k++) {
        bool is_complete = enter_node(&made, ((word *)chains.data)[k], shown->context);
        if (made.entry.shape.kernel == WHOLE_GRAPH) shown->verdict = DROP;
        if (made.entry.shape.kernel != FREE)
            account_for(&(lane){.context = shown->context, .account = shown->accounts}, &made.entry.shape, 0);
        if (!is_complete) made.entry.shape.kernel = UNKNOWN_KERNEL, made.entry.size = made.entry.time = 0;
        append_with_blocks(&entries, &made.entry);
    }
    if (shown->verdict == DROP) {
        discard(shown->accounts);
    } else {
        need_session();
        tell(GRAPH, FIELDS(shown->context->id, shown->id, settings & WAITS), entries.data, entries.size);
    }
    discard(&chains), discard(&entries);
    while (settings & WAITS && shown->verdict == UNDECIDED) await(TWIN);
}

static bool replace(word clone, const word *nodes, size_t count, word child) {
    buffer before = {0}, later = {0};
    word added;
    bool is_done = list(&before, INDEX_cuGraphNodeGetDependencies, nodes[0]) &&
                   list(&later, INDEX_cuGraphNodeGetDependentNodes, nodes[count - 1]) &&
                   !DRIVER(cuGraphAddChildGraphNode, &added, clone, before.data, before.size / sizeof(word), child);
    for (size_t at = 0; is_done && at < later.size; at += sizeof(word))
        is_done = !DRIVER(cuGraphAddDependencies, clone, &added, later.data + at, 1);
    while (is_done && count) is_done = !DRIVER(cuGraphDestroyNode, nodes[--count]);
    discard(&before), discard(&later);
    return is_done;
}

/* Each run has a lane, and so scratch, of its own, since chains may run side by side. */
static bool fuse_run(graph *of, word stream, const word *nodes, size_t count) {
    any_entry made;
    word child = 0;
    lane *builder = duplicate(
        &(lane){.id = of->stream, .context = of->context, .target = stream, .account = &of->accounts[1]}, sizeof(lane));
    builder->next = of->builders, of->builders = builder;
    if (DRIVER(cuStreamBeginCapture_v2, stream, RELAXED)) return false;
    for (size_t k = 0; k < count; k++) enter_node(&made, nodes[k], of->context), hold(builder, &made.entry);
    submit(builder, NULL);
    discard(&builder->held);
    if (DRIVER(cuStreamEndCapture, stream, &child)) return false;
    if (of->overlay) return cover(of->overlay, nodes, count, child);
    bool is_done = replace(of->clone, nodes, count, child);
    DRIVER(cuGraphDestroy, child);
    return is_done;
}

static word scratch_of(const graph *of) {
    word total = 0;
    for (const lane *each = of->builders; each; each = each->next) total += each->scratch_bytes;
    return total;
}

static bool build_twin(graph *of) {
    any_entry made;
    word stream;
    if (DRIVER(cuStreamCreate, &stream, NON_BLOCKING)) return false;
    buffer chains = chains_of(of->clone);
    const word *nodes = (const word *)chains.data;
    bool is_sound = true;
    int earlier_error = with_deferred_error(SUCCESS);
    for (size_t k = 0, start = 0; is_sound && k < chains.size / sizeof(word); k++) {
        if (enter_node(&made, nodes[k], of->context) && may_hold(reach_of(&made.entry, of->context, 0))) continue;
        if (k > start) is_sound = fuse_run(of, stream, nodes + start, k - start);
        if (made.entry.shape.kernel != FREE)
            account_for(&(lane){.context = of->context, .account = &of->accounts[1]}, &made.entry.shape, 0);
        start = k + 1;
    }
    discard(&chains);
    DRIVER(cuStreamDestroy_v2, stream);
    is_sound &= !with_deferred_error(SUCCESS) && !DRIVER(cuEventCreate, &of->last_launch, WITHOUT_TIMING);
    defer_error(earlier_error);
    of->exports = exports;
    /* An overlay's scratch could take the room that the graph itself needs at its launch. */
    if (of->overlay) return is_sound && !scratch_of(of) && (of->twin = of->instance);
    return is_sound && !DRIVER(cuGraphInstantiateWithFlags, &of->twin, of->clone, of->flags);
}

/* The driver keeps a graph until its launches are done. */
static void drop_twin(graph *of) {
    bool is_pushed = !of->context->is_gone && push_context(of->context);
    if (of->overlay) drop_overlay(of->overlay, of->context->is_gone);
    else if (of->twin && !of->context->is_gone) DRIVER(cuGraphExecDestroy, of->twin);
    if (of->clone && !of->context->is_gone) DRIVER(cuGraphDestroy, of->clone);
    pop_context(is_pushed);
    for (lane *each; (each = of->builders); free(each)) of->builders = each->next, retire_scratch(each);
    of->twin = of->clone = 0, of->overlay = NULL, of->verdict = DROP;
}

word scratch_of_twins(const context *in) {
    word total = 0;
    for (const graph *each = all; each; each = each->next) total += each->context == in ? scratch_of(each) : 0;
    return total;
}

/* Not while another thread may be launching one. */
void drop_twins_with_scratch(void) {
    for (graph *each = all; each && !launches_under_way; each = each->next)
        if (scratch_of(each)) drop_twin(each);
}

void forget_graph_launches(void) { launches_under_way = 0; }

void switch_overlays_off(void) {
    while (launches_under_way) unlock(), sched_yield(), lock();
    for (graph *each = all; each; each = each->next)
        if (each->overlay && !each->context->is_gone) switch_overlay(each->overlay, false);
}

void decide_on_twin(const word *fields, size_t size) {
    graph *of = get(&by_id, fields[0], 0);
    if (of && of->verdict != DROP && size) of->verdict = (enum verdict)fields[1];
}

/* `position` is that of the argument with flags. */
int on_instantiate(const call *called, int position) {
    enum { FREES_ON_LAUNCH = 1, HEEDS_PRIORITIES = 8 }; /* a twin can have these too */
    static word count;
    int result = on_unknown(called, 0);
    word flags = position ? called->at[position] : 0;
    if (result || !settings) return result;
    if (called->index != INDEX_cuGraphInstantiateWithFlags && flags) flags = *(word *)flags;
    lock();
    graph added = {.id = ++count, .instance = *(word *)called->at[0], .context = current_context(), .next = all};
    added.flags = flags & (FREES_ON_LAUNCH | HEEDS_PRIORITIES), flags -= added.flags;
    int error = flags || !added.context ? 0 : DRIVER(cuGraphClone, &added.clone, called->at[1]);
    if (error && (added.overlay = new_overlay(added.instance, called->at[1], &added.clone))) error = SUCCESS;
    if (added.context && (flags || error)) {
        added.clone = 0, added.verdict = DROP;
        account_as_a_whole(&added, error, false);
    }
    put(&by_id, added.id, 0, added.context ? all = duplicate(&added, sizeof added) : NULL);
    put(&by_handle, added.instance, 0, get(&by_id, added.id, 0));
    unlock();
    return result;
}

/* A twin serves only the lane on which its graph was shown. */
static bool is_its_lane(const graph *of, const lane *on) { return on && on->id == of->stream; }

/* Show a graph at its first launch, and build or drop its twin. Return whether this launch may use one. */
static bool update_twin(graph *of, const lane *on) {
    if (on && of->verdict == UNSEEN && on->context == of->context)
        of->stream = on->id, look_at_legacy_stream(on), show(of);
    bool is_wanted = is_its_lane(of, on) && settings & FUSES && (of->verdict == TRY || of->verdict == KEEP);
    if (is_wanted && !of->twin && may_wait_for_the_gpu(on) && !build_twin(of)) of->verdict = DROP;
    if (of->verdict == DROP || !is_its_lane(of, on) || (of->twin && of->exports != exports)) drop_twin(of);
    return is_wanted && of->twin;
}

typedef struct {
    bool uses_twin, is_timed;
} choice;

/* During a trial, the original and the twin take turns. */
static choice choose(graph *of, bool may_use_twin) {
    bool is_timed = may_use_twin && of->verdict == TRY && of->launches < TIMED_LAUNCHES;
    bool uses_twin = may_use_twin && (is_timed ? of->launches++ % 2 : of->verdict == KEEP);
    if (of->overlay && !switch_overlay(of->overlay, uses_twin)) return drop_twin(of), (choice){false, false};
    return (choice){uses_twin, is_timed};
}

/* Another thread may destroy the graph once the lock is gone, so nothing of it is read after that. */
static int launch_and_unlock(const call *called, const graph *of, const lane *on, word stream, choice chosen) {
    bool uses_twin = chosen.uses_twin;
    timing *timed = chosen.is_timed ? start_timing(of->context, on->stream, TIMED_GRAPH, of->id, uses_twin) : NULL;
    call made = *called;
    word last_launch = of->last_launch;
    if (last_launch && !is_its_lane(of, on)) /* CUDA keeps one graph's launches in order on any streams */
        DRIVER(cuStreamWaitEvent, stream, last_launch, 0);
    if (uses_twin) made.at[0] = of->twin;
    if (settings & REPORTS && of->accounts[uses_twin].size) note_account(), tell_all(&of->accounts[uses_twin]);
    launches_under_way += uses_twin;
    int result = pass_and_unlock(&made);
    launches_under_way -= uses_twin;
    if (uses_twin) DRIVER(cuEventRecord, last_launch, stream);
    if (timed) lock(), mark(timed), end_timing(timed), unlock();
    return result;
}

int on_graph_launch(const call *called, int variant) {
    (void)variant;
    if (!settings) return on_graph_change(called, false);
    word stream = stream_of(called, called->at[1]);
    lock();
    graph *of = get(&by_handle, called->at[0], 0);
    lane *on = find_lane(stream);
    interrupt_stream(on, INTERRUPTED, name_of(called));
    if (on) on->is_finite = false;
    else note_unseen_work(stream);
    if (of) of->has_run = true;
    if (!of || (of->verdict == UNSEEN && settings & IDLE)) return with_deferred_error(pass_and_unlock(called));
    choice chosen = choose(of, update_twin(of, on));
    return with_deferred_error(launch_and_unlock(called, of, on, stream, chosen));
}

/* The variant is true if the graph is destroyed. */
int on_graph_change(const call *called, int is_destroyed) {
    lock();
    graph *of = get(&by_handle, called->at[0], 0);
    if (of && of->verdict == UNSEEN && !of->has_run) account_as_a_whole(of, SUCCESS, true);
    if (of) drop_twin(of);
    if (of && is_destroyed) {
        graph **link = &all;
        while (*link != of) link = &(*link)->next;
        *link = of->next;
        put(&by_handle, called->at[0], 0, NULL), put(&by_id, of->id, 0, NULL);
        if (of->last_launch && !of->context->is_gone) DRIVER(cuEventDestroy_v2, of->last_launch);
        discard(&of->accounts[0]), discard(&of->accounts[1]), free(of);
    }
    unlock();
    return on_unknown(called, 0);
}
