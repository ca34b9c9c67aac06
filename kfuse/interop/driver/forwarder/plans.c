/* The session's plans: a trie of their shapes, and for each the executor's tables that match and run it. */
#include "forwarder.h"

enum { SHARED_BYTES = 1 };
enum { FUSED, AS_WRITTEN, MARK, SAVE, UNDO, COMPARE };

/* A fused kernel, which is loaded when it first runs. */
typedef struct {
    word most_shared_bytes, handle;
    char *name, *image;
} function;

typedef struct {
    word kind, number; /* of its function or its check, or where its entry starts */
    kfuse_call call;
} item;

/* One way to run a plan. */
typedef struct {
    word id, scratch_bytes, argument_bytes, item_count;
    item items[]; /* and then each buffer's tenancy, and the moves from the tape to the arguments */
} way;

/* The items that use a buffer. There are none if the first comes after the last. */
typedef struct {
    uint32_t first, last;
} tenancy;

/* An address on the tape. */
typedef struct {
    kfuse_place place;
    uint32_t entry, argument; /* where both start among the entries */
    uint32_t is_written;
    enum { BOUNDED, FORWARDS, BOTH_WAYS } direction; /* in which it is accessed at offsets that no proof knows */
} use;

/* A buffer: its first use, and the known offsets that are accessed from there. */
typedef struct {
    word use, is_unbounded;
    int64_t start, stop;
} footprint;

typedef struct {
    word id, context, is_awaited, length, count, is_general, may_move, tape_size, use_count, buffer_count;
    word last_entry; /* of those that it runs: where it starts */
    shape shapes[];  /* and then the uses, the buffers, the moves from the entries to the tape, and the key */
} tables;

struct plan {
    const tables *tables;
    const use *uses;
    const footprint *buffers;
    const kfuse_moves *moves;
    const kfuse_key *key;
    node *node;
    plan *next;
    /* The ways to run it: once the timed `turns` are over, without scratch, and in a graph. */
    const way *usual, *modest, *untried;
    buffer turns;
    bool is_unproven; /* it runs as written, but for its turns */
    word patience;    /* microseconds that the verdict on those is worth waiting for */
};

static map functions, plans, ways;
static word trials;

static const void *after_moves(const kfuse_moves *moves) { return moves->moves + moves->count; }

plan *plan_with_id(word id) { return get(&plans, id, 0); }

bool has_trials(void) { return trials; }

static node *any_child_of(const node *parent, const shape *wanted) {
    node *each = parent->children;
    while (each && memcmp(&each->shape, wanted, sizeof *wanted)) each = each->sibling;
    return each;
}

node *child_of(const node *parent, const shape *wanted) {
    node *found = any_child_of(parent, wanted);
    return found && (found->live_plans || found->live_below) ? found : NULL;
}

void add_function(const word *fields, size_t size) {
    function *added = NEW(function);
    added->most_shared_bytes = fields[1], added->name = duplicate(fields + 2, size - 2 * sizeof *fields);
    added->image = added->name + padded(strlen(added->name) + 1);
    put(&functions, fields[0], 0, added);
}

void add_way(const word *fields, size_t size) { put(&ways, fields[0], 0, duplicate(fields, size)); }

void add_plan(const word *fields, size_t size) {
    plan *added = NEW(plan), **link;
    const tables *its = added->tables = duplicate(fields, size);
    added->uses = (const use *)(its->shapes + its->count);
    added->buffers = (const footprint *)(added->uses + its->use_count);
    added->moves = (const kfuse_moves *)(added->buffers + its->buffer_count);
    added->key = after_moves(added->moves);
    node *at = context_with_id(its->context)->roots[its->is_awaited];
    for (const shape *each = its->shapes; each < its->shapes + its->count; each++) {
        node *next = any_child_of(at, each);
        if (!next) at->children = next = duplicate(&(node){*each, at, .sibling = at->children}, sizeof *next);
        at = next;
    }
    for (link = &at->plans; *link && its->is_general;) link = &(*link)->next; /* the exact ones come first */
    added->node = at, added->next = *link, *link = added;
    put(&plans, its->id, 0, added);
}

static void set_usual(plan *of, const way *usual) {
    word change = (word)(!!usual - !!of->usual);
    note_interest(!!usual - !!of->usual);
    of->usual = usual, of->node->live_plans += change;
    if (of->tables->length < of->tables->count) of->node->live_stretches += change;
    for (node *above = of->node->parent; above; above = above->parent) above->live_below += change;
}

static bool is_on_trial(const plan *of) { return of->turns.size || of->is_unproven; }

/* Without a usual way, nothing is held for a plan. The turns come in reverse order. */
void set_turns(const word *fields, size_t size) {
    plan *of = plan_with_id(fields[0]);
    set_usual(of, get(&ways, fields[1], 0));
    of->modest = get(&ways, fields[2], 0), of->untried = get(&ways, fields[3], 0);
    trials -= is_on_trial(of), of->turns.size = 0;
    of->is_unproven = fields[4], of->patience = fields[5];
    append(&of->turns, fields + 6, size - 6 * sizeof *fields);
    trials += is_on_trial(of);
}

static allocation *allocation_of(const use *each, const char *tape) {
    allocation *found;
    memcpy(&found, tape + each->place.allocation, sizeof found);
    return found;
}

static word address_of(const use *each, const char *tape) {
    word offset;
    memcpy(&offset, tape + each->place.offset, sizeof offset);
    return allocation_of(each, tape)->state.address + offset;
}

/* The key tests that known offsets stay in the allocation that a pointer lies in. Others could lead to the neighbour,
 * or from the midst of an allocation to any later one, as when a part of a vector is indexed by the whole's numbers. */
static bool may_reach(const use *each, const char *tape, const allocation *other) {
    const allocation *own = allocation_of(each, tape);
    word address = address_of(each, tape);
    if (other == own || each->direction == BOUNDED || own->serial) return other == own;
    if (other->serial && (other = find_allocation(other->start)) == own) return false; /* tenants.c sees to that */
    if (!other) return true;
    if (other->start < own->start) return each->direction == BOTH_WAYS && other == find_neighbour(address);
    return other == find_neighbour(address) || (own->start < address && address < own->stop);
}

static bool may_hide_a_conflict(const use *doubted, const use *all, const use *end, const char *tape) {
    const allocation *own = allocation_of(doubted, tape), *neighbour = find_neighbour(address_of(doubted, tape));
    bool is_at_a_border = neighbour && may_reach(doubted, tape, neighbour);
    for (const use *each = all; each < end; each++) {
        const allocation *other = allocation_of(each, tape);
        if (other == own || !(each->is_written || doubted->is_written)) continue;
        if (may_reach(doubted, tape, other) || (is_at_a_border && may_reach(each, tape, neighbour))) return true;
    }
    if (!is_at_a_border || !doubted->is_written) return false;
    return own->is_freed || (neighbour->is_shared && !(settings & DEFERS_ALL));
}

static bool are_alike(const use *one, const use *other, const char *tape) {
    return one->direction == other->direction && one->is_written == other->is_written &&
           allocation_of(one, tape) == allocation_of(other, tape) && address_of(one, tape) == address_of(other, tape);
}

/* Each pair of uses is tested, but the steps of a loop mostly have the same few. */
static bool is_doubtful(const plan *of, const char *tape) {
    static buffer distinct;
    const use *last = of->uses + of->tables->use_count, *each = of->uses, *all = NULL, *end = NULL;
    while (each < last && each->direction == BOUNDED) each++;
    if (each == last) return false;
    for (each = of->uses, distinct.size = 0; each < last; each++) {
        const use *known = all;
        while (known != end && !are_alike(known, each, tape)) known++;
        if (known == end) append(&distinct, each, sizeof *each);
        all = (const use *)distinct.data, end = all + distinct.size / sizeof *all;
    }
    for (each = all; each != end; each++)
        if (each->direction != BOUNDED && may_hide_a_conflict(each, all, end, tape)) return true;
    return false;
}

static const entry *entry_at(const lane *on, word start) { return (const entry *)(on->held.data + on->head + start); }

/* Write the tape that a queue would have for these entries, and test it. */
static bool matches(const plan *wanted, const lane *on, buffer *tape) {
    const use *end = wanted->uses + wanted->tables->use_count;
    tape->size = 0;
    kfuse_pack(wanted->moves, on->held.data + on->head, 0, extend(tape, wanted->tables->tape_size));
    for (const use *each = wanted->uses; each < end; each++) {
        word address;
        memcpy(&address, tape->data + each->place.offset, sizeof address);
        allocation *found = block_at(address, entry_at(on, each->entry)->time);
        if (!found && !(found = find_allocation(address))) return false;
        memcpy(tape->data + each->place.offset, &(word){address - found->state.address}, sizeof address);
        memcpy(tape->data + each->place.allocation, &(kfuse_allocation *){&found->state}, sizeof found);
    }
    if (!kfuse_match(wanted->key, tape->data, (uint32_t)tape->size)) return false;
    if (!is_doubtful(wanted, tape->data)) return true;
    if (settings & REPORTS) tell(DOUBTED, FIELDS(wanted->tables->id), NULL, 0);
    return false;
}

static bool load(function *each) {
    word module, handle;
    int fixed = 0;
    if (DRIVER(cuModuleLoadData, &module, each->image) || DRIVER(cuModuleGetFunction, &handle, module, each->name))
        return false;
    DRIVER(cuFuncGetAttribute, &fixed, SHARED_BYTES, handle);
    if (DRIVER(cuFuncSetAttribute, handle, MOST_DYNAMIC_SHARED_BYTES, each->most_shared_bytes - (word)fixed))
        return false;
    each->handle = handle;
    return true;
}

/* A plan runs whole or not at all, since a store may have been dropped for the sake of a later kernel. */
static bool is_loaded(const way *chosen, bool may_load) {
    for (const item *each = chosen->items; each < chosen->items + chosen->item_count; each++) {
        function *its = each->kind == FUSED ? get(&functions, each->number, 0) : NULL;
        if (its && !its->handle && !(may_load && load(its))) return false;
    }
    return true;
}

static const way *next_way(const lane *on, const plan *of) {
    if (on->account || !of->turns.size) return on->account ? of->untried : of->usual;
    word id;
    memcpy(&id, of->turns.data + of->turns.size - sizeof id, sizeof id);
    return get(&ways, id, 0);
}

/* Return how many of a plan's buffers tenants.c must keep apart: all, or none if no block of a pool is among them. */
static size_t list_tenants(const plan *of, const way *chosen, const char *tape, buffer *tenants) {
    const tenancy *times = (const tenancy *)(chosen->items + chosen->item_count);
    bool has_blocks = false;
    tenants->size = 0;
    for (const footprint *each = of->buffers; each < of->buffers + of->tables->buffer_count; each++, times++) {
        word address = address_of(&of->uses[each->use], tape);
        tenant added = {allocation_of(&of->uses[each->use], tape),
                        address + (word)each->start,
                        address + (word)each->stop,
                        times->first,
                        times->last,
                        .is_unbounded = each->is_unbounded};
        has_blocks |= added.of->serial;
        append(tenants, &added, sizeof added);
    }
    return has_blocks ? tenants->size / sizeof(tenant) : 0;
}

/* Launches that run as written take their addresses from the entries. */
static void redirect_entries(lane *on, const plan *of, const char *tape) {
    for (const use *each = of->uses; each < of->uses + of->tables->use_count; each++)
        if (allocation_of(each, tape)->displacement && each->entry <= of->tables->last_entry)
            memcpy(on->held.data + on->head + each->argument, &(word){address_of(each, tape)}, sizeof(word));
}

static void run_way(lane *on, const plan *of, const way *chosen, const char *tape, timing *timed) {
    static buffer arguments;
    const item *end = chosen->items + chosen->item_count;
    kfuse_stream stream = {.stream = (void *)on->target,
                           .launch = (kfuse_launcher *)real_function(INDEX_cuLaunchKernel)};
    arguments.size = 0;
    kfuse_pack((const kfuse_moves *)((const tenancy *)end + of->tables->buffer_count), tape, on->scratch,
               extend(&arguments, chosen->argument_bytes));
    for (const item *each = chosen->items; each < end; each++) {
        kfuse_call fused = each->call;
        if (each->kind == FUSED) {
            fused.function = (void *)((function *)get(&functions, each->number, 0))->handle;
            defer_error(kfuse_launch_one(&fused, &stream, arguments.data));
        } else if (each->kind == AS_WRITTEN) {
            defer_error(run_as_written(entry_at(on, each->number), on->target));
        } else if (each->kind == SAVE) {
            extent written;
            save_span(on, each->number, memcpy(&written, arguments.data + fused.start, sizeof written));
        } else if (each->kind != MARK) {
            (each->kind == UNDO ? undo_spans : compare_spans)(on);
        } else if (timed && each + 1 < end) {
            mark(timed);
        }
    }
}

/* Return whether a way has the memory that it needs. */
static bool settle(lane *on, const plan *of, const way *chosen, const char *tape, buffer *tenants) {
    word scratch_bytes = chosen->scratch_bytes, end_time = entry_at(on, of->tables->last_entry)->time;
    size_t count = list_tenants(of, chosen, tape, tenants);
    tenants->size = count * sizeof(tenant);
    return house((tenant *)tenants->data, count, end_time, &scratch_bytes, of->tables->may_move) &&
           has_scratch(on, scratch_bytes);
}

/* What holding has cost counts in a trial, if the GPU was idle meanwhile. */
static word idle_microseconds(const lane *on) {
    return on->held_since && !is_busy(on) ? (word)(1e6 * (now() - on->held_since)) : 0;
}

size_t run_plan(lane *on, plan *wanted) {
    static buffer tape, tenants;
    word idle = is_on_trial(wanted) && !on->account ? idle_microseconds(on) : 0; /* before any wait of our own */
    if (wanted->is_unproven && !wanted->turns.size && !on->account)
        wanted->is_unproven = false, trials--, await_times(on, wanted->patience);
    bool is_timed = !on->account && wanted->turns.size;
    if (!wanted->usual || !matches(wanted, on, &tape)) return 0;
    const way *chosen = next_way(on, wanted);
    word id = chosen->id;
    if (!settle(on, wanted, chosen, tape.data, &tenants) &&
        !settle(on, wanted, chosen = wanted->modest, tape.data, &tenants))
        return 0;
    if (!is_loaded(chosen, false) && !may_wait_for_the_gpu(on)) return 0; /* as loading may */
    if (!is_loaded(chosen, true)) return set_usual(wanted, NULL), 0;
    timing *timed = NULL;
    if (is_timed) {
        wanted->turns.size -= sizeof id, trials -= !is_on_trial(wanted);
        timed = start_timing(on->context, on->target, TIMED_WAY, id, idle);
    }
    size_t count = tenants.size / sizeof(tenant);
    move_out((tenant *)tenants.data, count, on->scratch);
    if (count) redirect_entries(on, wanted, tape.data);
    run_way(on, wanted, chosen, tape.data, chosen->id == id ? timed : NULL);
    move_home((tenant *)tenants.data, count, on->target);
    if (timed && chosen->id == id) mark(timed);
    if (timed) end_timing(timed);
    on->held_since = has_trials() ? now() : 0;
    if (on->account) compose(on->account, RAN, FIELDS(chosen->id), NULL, 0);
    else if (settings & REPORTS) note_account(), tell(RAN, FIELDS(chosen->id), NULL, 0);
    return wanted->tables->length;
}

size_t run_a_plan_of(lane *on, const node *at, bool only_stretches) {
    size_t ran = 0;
    for (plan *each = at->plans; each && !ran; each = each->next)
        if (!only_stretches || each->tables->length < each->tables->count) ran = run_plan(on, each);
    return ran;
}
