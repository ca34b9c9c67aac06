/* Times work between events that nobody waits for, and keeps the waits for plans out of the program's own times. */
#include "forwarder.h"

#include <time.h>

struct timing {
    context *context;
    word stream, kind, id, detail;
    buffer events;
    timing *next;
};

static timing *first, **last = &first;
static map planning_at_events;

void mark(timing *of) {
    word event;
    if (DRIVER(cuEventCreate, &event, 0)) return;
    DRIVER(cuEventRecord, event, of->stream);
    append(&of->events, &event, sizeof event);
}

timing *start_timing(context *in, word stream, enum timed kind, word id, word detail) {
    timing *started = duplicate(&(timing){in, stream, kind, id, detail, {0}, NULL}, sizeof *started);
    mark(started);
    return started;
}

void end_timing(timing *ended) {
    *last = ended, last = &ended->next;
    wake_timer();
}

/* Tell the milliseconds of each span, or none if they cannot be had. Return false if they are still to come. */
static bool conclude(timing *of, bool may_wait) {
    const word *events = (const word *)of->events.data;
    size_t count = of->context->is_gone ? 0 : of->events.size / sizeof *events;
    bool is_pushed = count && push_context(of->context);
    int result = count ? DRIVER(cuEventQuery, events[count - 1]) : SUCCESS;
    if (result != NOT_READY || !may_wait) {
        buffer spans = {0};
        for (size_t k = 1; k < count && !result; k++)
            result = DRIVER(cuEventElapsedTime, extend(&spans, sizeof(float)), events[k - 1], events[k]);
        tell(TIMES, FIELDS(of->kind, of->id, of->detail), spans.data, result ? 0 : spans.size);
        discard(&spans);
        while (count) DRIVER(cuEventDestroy_v2, events[--count]);
    }
    pop_context(is_pushed);
    return result != NOT_READY || !may_wait;
}

static void conclude_in_order(bool may_wait) {
    for (timing *each; (each = first) && conclude(each, may_wait); free(each)) {
        if (!(first = each->next)) last = &first;
        discard(&each->events);
    }
}

bool collect_timings(void) {
    if (!is_capturing()) conclude_in_order(true);
    return first;
}

void end_timings(void) { conclude_in_order(false); }

/* The GPU is idle while the session judges, so that gets only a share of the time that the GPU has taken, and the
 * `patience`. The wait has an end, since a kernel may be waiting for the host. */
void await_times(const lane *on, word patience) {
    enum { MOST_SECONDS = 1, NAP_NANOSECONDS = 50000, SHARE = 8 };
    if (has_several_threads) return;
    bool is_ahead = is_busy(on); /* or else any times that are still to come are another stream's */
    if (!is_ahead && !patience) return;
    double begun = now();
    while (collect_timings() && is_ahead)
        if (nanosleep(&(struct timespec){0, NAP_NANOSECONDS}, NULL) || now() > begun + MOST_SECONDS) return;
    await_briefly(TURNS, (long)patience + (long)(1e6 * (now() - begun) / SHARE));
}

bool has_timed_events(void) { return planning_at_events.count; }

int on_event_record(const call *called, int position) {
    int result = on_stream_work(called, position);
    if (result || !(settings & DEFERS_ALL)) return result;
    lock();
    put(&planning_at_events, called->at[0], 0, (void *)(1 + (word)(1e6 * planning_seconds)));
    unlock();
    return result;
}

int on_elapsed_time(const call *called, int variant) {
    int result = on_unknown(called, variant);
    if (result || !(settings & DEFERS_ALL)) return result;
    lock();
    int64_t start = (int64_t)get(&planning_at_events, called->at[1], 0),
            stop = (int64_t)get(&planning_at_events, called->at[2], 0);
    unlock();
    float *milliseconds = (float *)called->at[0], planning = start && stop ? 1e-3f * (float)(stop - start) : 0;
    if (planning > 0) *milliseconds = *milliseconds > planning ? *milliseconds - planning : 0;
    return result;
}
