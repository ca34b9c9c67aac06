/* Waits, and `--skip-syncs`.
 *
 * A wait may be skipped if all that it would wait for is private work on one lane. It is only put off: more private work
 * may join that lane, and before anything else the wait is made after all. So every other stream and GPU, and the host,
 * find what they would have found.
 */
#include "forwarder.h"

#include <link.h>

/* All that is unfinished on `lane`, or in all of `context`, is private work of that lane. Either may be NULL. */
static struct {
    const context *context;
    lane *lane;
} known;
static bool is_owed, has_visible;
static word doubts;

bool has_visible_work(void) { return has_visible || has_shared_memory; }

static void make_up_for_skipped(void) {
    if (!is_owed) return;
    is_owed = false;
    submit(known.lane, "a wait that was put off");
    bool has_entered = enter(known.lane->context);
    defer_error(DRIVER(cuStreamSynchronize, known.lane->stream));
    leave(has_entered);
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
    if (settings & SKIPS_SYNCS && !exports && known.lane && (on ? known.lane == on : in && known.context == in)) {
        is_owed = true;
        unlock();
        return with_deferred_error(SUCCESS);
    }
    note_work(NULL, VISIBLE);
    interrupt_stream(on, WAITED, name_of(called));
    word before = doubts, stream = on ? on->stream : 0;
    int result = pass_and_unlock(called);
    bool may_skip = settings & SKIPS_SYNCS && !dl_iterate_phdr(is_for_network_cards, NULL);
    if (result || !(may_skip || settings & WAITS)) return with_deferred_error(result);
    lock();
    if (before == doubts && in && !has_several_contexts()) has_visible = false;
    if (before == doubts && may_skip && stream != PER_THREAD_STREAM) known.context = in, known.lane = on;
    unlock();
    return with_deferred_error(result);
}
