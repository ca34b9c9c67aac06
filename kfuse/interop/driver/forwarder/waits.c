/* Waits, and `--skip-syncs`.
 *
 * A wait may be skipped if all that it would wait for is private work on one lane. It is only put off: more private
 * work may join that lane, and before anything else the wait is made after all. So every other stream and GPU, and the
 * host, find what they would have found.
 */
#include "forwarder.h"

#include <link.h>

/* All that is unfinished on `lane`, or in all of `context`, is private work of that lane. Either may be NULL. */
static struct {
    const context *context;
    lane *lane;
} known;
static bool is_sure; /* or else `known` only says whose wait is owed */
static bool is_owed, has_visible;
static word doubts;

bool has_visible_work(void) { return has_visible || has_shared_memory; }

static void make_up_for_skipped(void) {
    if (!is_owed) return;
    is_owed = false;
    submit(known.lane, "a wait that was put off");
    bool is_pushed = push_context(known.lane->context);
    defer_error(DRIVER(cuStreamSynchronize, known.lane->stream));
    pop_context(is_pushed);
}

void note_work(lane *on, unsigned reach) {
    has_visible |= on && reach & VISIBLE;
    if (on && !on->thread && !(reach & VISIBLE) && (known.lane ? known.lane == on : known.context == on->context)) {
        known.lane = on;
        return;
    }
    make_up_for_skipped();
    known.context = NULL, known.lane = NULL, doubts++;
}

/* What has been submitted is waited for after all, since that keeps nothing from fusing. */
void put_off_wait(lane *holder, bool is_for_the_context) {
    if (known.lane != holder) note_work(NULL, VISIBLE);
    defer_error(is_for_the_context ? DRIVER(cuCtxSynchronize, 0) : DRIVER(cuStreamSynchronize, LEGACY_STREAM));
    is_sure &= known.lane == holder;
    known.lane = holder, is_owed = true;
}

void wait_for_submitted_work(void) {
    if (is_owed) defer_error(DRIVER(cuStreamSynchronize, known.lane->target));
}

static int is_for_network_cards(struct dl_phdr_info *library, size_t size, void *none) {
    (void)size, (void)none;
    return strstr(library->dlpi_name, "libibverbs") || strstr(library->dlpi_name, "libfabric") ||
           strstr(library->dlpi_name, "libgdrapi");
}

int on_wait(const call *called, int scope) {
    if (!settings) return on_unknown(called, 0);
    lock();
    lane *on = scope == FOR_A_STREAM ? find_lane(stream_of(called, called->at[0])) : NULL;
    context *in = scope == FOR_A_STREAM || is_capturing() ? NULL : current_context();
    if (in && scope == FOR_A_CONTEXT && called->at[0] && called->at[0] != in->handle) in = NULL;
    if (settings & SKIPS_SYNCS && is_sure && !exports && known.lane &&
        (on ? known.lane == on : in && known.context == in)) {
        is_owed = true;
        unlock();
        return with_deferred_error(SUCCESS);
    }
    interrupt_stream(on, WAITED, name_of(called));
    note_work(NULL, VISIBLE);
    word before = doubts, stream = on ? on->stream : 0;
    bool is_alone = !calls_under_way, keeps_anything = in && (has_several_threads || retired_bytes(in));
    int result = pass_and_unlock(called);
    bool may_skip = settings & SKIPS_SYNCS && is_alone && !dl_iterate_phdr(is_for_network_cards, NULL);
    if (result || !(may_skip || keeps_anything || settings & WAITS)) return with_deferred_error(result);
    lock();
    if (before == doubts && in) note_idle(in);
    if (before == doubts && in && !has_several_contexts()) has_visible = false;
    if (before == doubts && !is_owed && may_skip && stream != PER_THREAD_STREAM)
        known.context = in, known.lane = on, is_sure = true;
    unlock();
    return with_deferred_error(result);
}
