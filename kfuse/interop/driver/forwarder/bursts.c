/* Shows the session bursts of entries, and lets launches pass unseen while there is neither a burst nor a plan. */
#include "forwarder.h"

enum { FIRST_BURST = 1100, LONGEST_STEP = 256, SECONDS_BETWEEN_FRESH_BURSTS = 1, LAUNCHES_AFTER_A_LOOKUP = 64 };

static atomic_int interests, launches_to_look_at;
static word launches, still_to_show, still_to_pass, bursts;
static bool is_showing, is_midway;

word launch_count(void) { return launches; }

bool is_passive(void) {
    if (!settings) return true;
    return (!interests || settings & IDLE) && !launches_to_look_at && !has_mail() &&
           !(settings & (WAITS | SKIPS_SYNCS | REPORTS));
}

bool may_fuse_soon(void) { return settings & FUSES && (interests || settings & (WAITS | OPENING)); }

void note_interest(int change) {
    if (change > 0 && !interests && !(settings & (WAITS | SKIPS_SYNCS | REPORTS))) doubt_lanes();
    interests += change;
}

/* This gives kernels their numbers in the same order in every run, whenever the bursts come. */
void expect_a_new_kernel(void) { launches_to_look_at = LAUNCHES_AFTER_A_LOOKUP; }

void watch_for(word count) {
    note_interest(!!count - !!still_to_show);
    still_to_show = count, still_to_pass = 0, is_showing = false, is_midway = true, bursts++;
}

/* Nothing has been launched since the last submission, so this burst has the start of its excerpt. */
void watch_afresh(void) {
    static double last;
    if (last && now() - last < SECONDS_BETWEEN_FRESH_BURSTS) return;
    watch_for(FIRST_BURST), want_lines();
    last = now(), is_midway = false;
}

void put_off_burst(void) { still_to_pass = is_midway && !is_showing ? LONGEST_STEP : 0; }

void tell_of(enum news kind, const word *fields, size_t field_bytes, const entry *each, size_t count) {
    static buffer shown;
    for (shown.size = 0; count--; each = after(each)) append_with_blocks(&shown, each);
    tell(kind, fields, field_bytes, shown.data, shown.size);
}

void show_entry(lane *on, const entry *each, bool is_held) {
    enum gap gap = on->gap;
    if (each->shape.kernel == FREE) {
        if (still_to_show && is_showing && on->burst == bursts && !gap && !(settings & WAITS))
            tell_of(SEEN, FIELDS(on->context->id, on->id, NO_GAP, launches, still_to_show), each, 1);
        return;
    }
    on->gap = NO_GAP;
    if (launches_to_look_at) launches_to_look_at--;
    if (settings & IDLE) return;
    launches++;
    if (still_to_pass && --still_to_pass) return;
    if (!still_to_show || settings & WAITS || (is_held && !is_showing)) return;
    if (is_midway && on->burst != bursts) gap = NO_GAP; /* launches may have passed since */
    is_showing = true, on->burst = bursts;
    if (!--still_to_show) note_interest(-1), consider_the_pool();
    tell_of(SEEN, FIELDS(on->context->id, on->id, gap, launches - 1, still_to_show), each, 1);
}
