/* The forwarder: a `libcuda.so.1` that passes every call on, and holds back only launches, fills and device copies.
 *
 * A call that it does not understand submits what is held first, and so is always safe. It decides nothing: what is
 * held, and what runs in its place, comes as tables from a session in another process. Without one it only forwards.
 *
 * All that is declared here is used under the one lock. Handlers take it themselves.
 */
#ifndef KFUSE_FORWARDER_H
#define KFUSE_FORWARDER_H

#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "../../../executor/executor.h"
#include "calls.h"
#include "channel.h"

struct lane;

/* The driver's constants that several files need. */
enum { DEVICE = 2, UNIFIED = 4 };       /* CUmemorytype */
enum { IS_MANAGED = 8 };                /* CUpointer_attribute */
enum { MOST_DYNAMIC_SHARED_BYTES = 8 }; /* CUfunction_attribute */
enum { WITHOUT_TIMING = 2 };            /* CUevent_flags */
enum { RELAXED = 2 };                   /* CUstreamCaptureMode */

/* process.c */

enum { FUSES = 1, WAITS = 2, SKIPS_SYNCS = 4, REPORTS = 8, DEFERS_ALL = 16, LOGS = 32 }; /* as in settings.py */
enum { STARTED = 64 };  /* so that `settings` is not 0 where no other applies */
enum { OPENING = 128 }; /* a region's first launches are being put off */
enum { IDLE = 256 };    /* outside regions, in a program that has attached the forwarder itself */
/* None is set until the driver is initialised, or once the session is gone. */
extern atomic_uint settings;

void lock(void), unlock(void);
double now(void);
/* Keep the error of work that was held, for the next call that can fail to return. */
void defer_error(int result);
int with_deferred_error(int result);
/* Have the timer look at what is held, and at timings. */
void wake_timer(void);
void start_once(void), end_at_exit(void);
/* Take on a region's settings, as far as the command's allow, or with 0 the usual ones. */
void switch_to(unsigned flags);
/* A program that has attached the forwarder itself gets a session only once there is a use for one. */
void need_session(void);
handler on_init;

/* contexts.c */

typedef struct context {
    word id, handle;
    int device;
    bool is_gone, reads_host_memory;
    struct node *roots[2]; /* for the plans that are tried first, and those that are waited for */
    struct context *next;
} context;

/* Of the GPUs that have had a context, or 0. It needs no lock. */
extern atomic_uint newest_capability;

context *current_context(void);
bool has_several_contexts(void);
/* Make a context current, and return what `pop_context` needs to undo that. */
bool push_context(const context *);
void pop_context(bool is_pushed);
context *context_with_id(word id);
enum { DESTRUCTION, RESET, RELEASE };
handler on_context_end;

/* memory.c */

typedef struct {
    kfuse_allocation state;
    word start, stop;
    context *context;
    const struct module *module; /* of a variable */
    bool is_shared;              /* the host, another process or a network card can see it */
    bool is_freed;               /* by a call that is held */
    word last_hold;
    word serial, lent_at, died_at, displacement; /* of a pool's block */
} allocation;

/* Allocations in a buffer, sorted by address. `rank` is how many start at or before one. */
#define ITEMS(list) ((allocation **)(list).data)
#define COUNT_OF(list) ((list).size / sizeof(allocation *))
allocation *new_allocation(word start, word size);
size_t rank(const buffer *, word address);
void put_in(buffer *, allocation *);
allocation *take_out(buffer *, size_t index);

enum memory_kind { DEVICE_MEMORY, PITCHED_MEMORY, POOL_MEMORY, OTHER_POOL_MEMORY, SHARED_MEMORY, REGISTERED_MEMORY };

/* Whether any allocation has ever been shared. */
extern bool has_shared_memory;
/* How often device memory was opened to another process or a network card. */
extern word exports;

/* Return the allocation that an address lies in, or else just behind. */
allocation *find_allocation(word address);
/* Return another that it may be meant for: one that ends there, or that starts a little later, as with `x - 1`. */
allocation *find_neighbour(word address);
void add_allocation(word start, word size, bool is_shared, const struct module *, const char *name);
void announce_allocations(void);
void forget_allocation(word start);
void forget_allocations(const context *, const struct module *);
void hold_free_of(struct lane *, allocation *, bool is_async);
enum { FREES_HOST_MEMORY = 1 };
handler on_allocate, on_free, on_export, on_address_query, on_memory_info;

/* entries.c */

/* What a plan's trie tells launches apart by. transfers.c says what the numbers of a fill or a copy mean. */
typedef struct {
    uint32_t kernel, grid[3], block[3], shared_bytes;
} shape;
enum { UNKNOWN_KERNEL, FILL, COPY, FREE, WHOLE_GRAPH, FIRST_KERNEL };

/* A launch, a fill, a copy or a free. A kernel's arguments are followed by the addresses of its variables. */
typedef struct {
    shape shape;
    word size, time; /* the latter is 0 where it is not known which blocks it means */
    word arguments[];
} entry;

/* The width of a free's grid. */
enum { AT_ONCE, IN_ORDER, TO_A_POOL };

enum { MOST_PARAMETER_BYTES = 4096, MOST_VARIABLES = 64 };
typedef union {
    entry entry;
    char room[sizeof(entry) + MOST_PARAMETER_BYTES + MOST_VARIABLES * sizeof(word)];
} any_entry;

static inline size_t size_of(const entry *each) { return sizeof *each + each->size; }
static inline const entry *after(const entry *each) { return (const entry *)((const char *)each + size_of(each)); }

/* Who could notice an entry. It is 0 for one that uses only private memory, through its arguments. */
enum reach { PRINTS = 1, ROAMS = 2, OPAQUE = 4, READS_SHARED = 8, WRITES_SHARED = 16, UNLISTED = 32 };
enum { MAY_STRAY = 64 }; /* it has a pointer into the midst of an allocation, which may be meant for a later one */
enum { BORDERS_SHARED = 128 }; /* it writes through a pointer that may be meant for shared memory next door */
enum { VISIBLE = PRINTS | READS_SHARED | WRITES_SHARED | BORDERS_SHARED };

/* `hold` becomes the `last_hold` of each allocation that the entry uses. */
unsigned reach_of(const entry *, const context *, word hold);
bool may_hold(unsigned reach);
int run_as_written(const entry *, word stream);

/* blocks.c */

/* Return the time for the next entry. */
word stamp(void);
allocation *block_at(word address, word time);
void forget_blocks(word start, word stop);
/* Have the pool tell of its blocks just while that is of use. */
void consider_the_pool(void);
/* As the session reads an entry: with a count, and the serial number and the ends of each block that it may mean. */
void append_with_blocks(buffer *, const entry *);

/* tenants.c */

/* A buffer of a plan, in one way to run it. */
typedef struct {
    allocation *of;
    word start, stop; /* of the bytes that the plan accesses, unless it `is_unbounded` */
    word first, last; /* of the items that use it */
    bool is_unbounded;
    bool moves, stays; /* to `room` in the scratch, and alive after the plan */
    word room;
} tenant;

/* Decide which must move, and add their room to the scratch. Return false if the plan cannot run. */
bool house(tenant *, size_t count, word end_time, word *scratch_bytes, bool may_move);
void move_out(tenant *, size_t count, word scratch), move_home(tenant *, size_t count, word stream);

/* images.c. Each appends nothing if the code cannot be read, or is certain to have no PTX and no source. */

void copy_image(buffer *, word start, bool has_source), copy_file(buffer *, const char *path);

/* modules.c and kernels.c */

typedef struct module {
    word id, handle;
    bool is_library, has_code, is_gone;
    bool is_own; /* a queue of kfuse's has loaded it */
} module;

typedef struct {
    word offset, size;
} parameter;

typedef struct {
    word offset, is_written;
} pointer;

/* A module's kernel in one context. */
typedef struct kernel {
    uint32_t id;
    const module *module;
    context *context;
    word handle, function; /* as the program launches it, and as a CUfunction */
    bool has_layout, is_described;
    buffer parameters;
    size_t parameter_bytes;
    word most_threads, required_block[3], launches;
    bool has_met_an_obstacle; /* shared or unlisted memory, which the report names */
    unsigned reach;
    buffer pointers, variables;
    struct kernel *next;
} kernel;

module *find_module(word handle);
/* Return its address in the current context, which is then in the address map, or 0. */
word find_variable(const module *, const char *name);
/* Return NULL for a handle whose origin was not seen. */
kernel *find_kernel(word handle, context *);
kernel *kernel_with_id(word id);
word kernel_count(void);
/* Whether a kernel, or a memory pool, is a queue's. That has its own plans, and its own report. */
bool is_own_kernel(word handle), is_own_pool(word handle);
void describe_kernel(const word *fields, size_t size);
enum { IS_LIBRARY = 1, FROM_FILE = 2 };
handler on_load, on_unload, on_get_module, on_get_variable, on_get_kernel, on_get_function;

/* launches.c and transfers.c */

typedef struct {
    word handle;
    uint32_t grid[3], block[3], shared_bytes;
    void **parameters, **extra;
} launch;

/* Return whether the launch is valid, and the entry has all that it takes to make it later. */
bool enter_launch(any_entry *, const launch *, const kernel *);
void add_variables(any_entry *, const kernel *);
bool enter_fill(any_entry *, const context *, word target, word pitch, word value, word element, word width,
                word height);
bool enter_copy(any_entry *, const context *, word target, word target_pitch, word source, word source_pitch,
                word width, word height);
int run_transfer(const entry *, word stream);

enum { IS_ASYNC = 8, IS_2D = 16, FROM_HOST = 32 };
handler on_launch, on_launch_ex, on_fill, on_copy, on_copy_2d;

/* lanes.c */

enum gap { NO_GAP, WAITED, INTERRUPTED };

/* The work of one stream. */
typedef struct lane {
    word id, stream;
    context *context;
    word target;         /* the stream that held work goes to */
    word thread, bridge; /* of a per-thread stream: its owner, and the event that orders it with `target` */
    bool is_bridged;     /* its owner has not made it wait for `target` yet */
    buffer held, early;  /* the latter are a region's first entries, while nothing is held */
    size_t head, count, freed_bytes;
    unsigned reach;    /* of all that is held */
    word first_hold;   /* counted over all lanes */
    double held_since; /* kept only during trials */
    struct node *node; /* where the held entries lead, or NULL */
    enum gap gap;      /* what has come since its last work */
    word burst;        /* the last that has shown any */
    word work, work_at_last_tick, quiet_ticks;
    word misses, pause, resumes_at;
    word scratch, scratch_bytes;
    buffer *account; /* for a lane that builds a graph: takes what the report is told */
    struct lane *next, *next_active;
    bool is_active;
    bool has_paused; /* since its last entry */
    bool is_finite;  /* all that it has unfinished is known to end by itself */
} lane;

/* Return NULL if nothing can be held on a stream now. */
lane *find_lane(word stream);
/* Where plans are waited for: return the one lane that holds work, if nobody could notice that it goes on doing so. */
lane *sole_holder(void);
/* Make a lane ready for more work, after what must come before that on other lanes. */
void start_work(lane *);
/* Submit, and let other work follow on the lane's stream. `cause` is for the report, and may be NULL. */
void interrupt(lane *, enum gap, const char *cause);
void interrupt_all(enum gap, const char *cause);
/* Interrupt all that a call on a stream comes after. Without a lane, that is everything. */
void interrupt_stream(lane *, enum gap, const char *cause);
/* The lane that has had work last, if that may still be fused. */
lane *latest_lane(void);
/* Of the entries that are held or early, or UINT64_MAX without any. */
word time_of_the_oldest(void);
void reconsider_all(void);
/* For the timer: submit the lanes whose host has paused. Return whether anything is still held. */
bool submit_after_pauses(void);
bool is_capturing(void);
void forget_lanes(const context *);
word all_scratch_bytes(const context *);
/* Whether the GPU is still at the work that the lane has submitted. */
bool is_busy(const lane *);
/* Whether no other lane may have a kernel that runs until the host, or this lane, tells it to end. */
bool may_wait_for_the_gpu(const lane *);
/* Find out whether the legacy stream's work has ended, before this lane's makes it look busy. */
void look_at_legacy_stream(const lane *);
/* Note work that has passed without a lane. It needs no lock. */
void note_unseen_work(word stream);
/* Forget which lanes' work ends by itself, since launches may have passed unseen. */
void doubt_lanes(void);
/* Make it safe to submit a lane from any thread. Only its own may call this. */
bool bridge(lane *);
extern atomic_bool has_several_threads;
/* Calls that have been noted, and may not have reached the driver. Only counted where waits are skipped. */
extern atomic_uint calls_under_way;
/* Let go of what was kept for work that has now been waited for. */
void note_idle(const context *);
/* Pass a call on, with the lock held until then. If the GPU is full, give back what kfuse has, and try again. */
int pass_and_unlock(const call *);
/* Pass on work that becomes no entry. As a rule, this takes no lock. */
int pass_unseen(const call *, word stream);
enum { IS_A_CALLBACK = -1 };
handler on_stream_start, on_stream_work, on_open_ended_work, on_stream_end, on_capture;

/* scratch.c */

/* Grow a lane's scratch to `size` if need be. Return whether it now has so much. */
bool has_scratch(lane *, word size);
void retire_scratch(lane *);
/* Free a context's retired scratch, or with NULL all. Return whether there was any. */
bool free_retired(const context *);
word retired_bytes(const context *);

/* holding.c */

/* Hold the entry of a call or pass that on, and unlock. */
int dispatch(const call *, lane *, entry *, bool is_complete, const char *line);
/* The same for the return of a block to its pool, which needs no call. */
void dispatch_return(const entry *);
/* Dispatch a lane's early entries after all. */
void reconsider(lane *);
void hold(lane *, const entry *);
/* Return whether an entry that is held may use an allocation. */
bool may_use(const lane *, const allocation *);
/* Run all that is held. */
void submit(lane *, const char *cause);
void note_pause(lane *, bool is_long);
void wait_for_descriptions(const word *kernels, size_t count);
void note_schedule(const word *fields, size_t size);
/* Tell the report of work as written. */
void account_for(const lane *, const shape *, unsigned reach);
/* Have the memory of the next launches checked for it. */
void check_afresh(void);
/* Note that the report is told something. */
void note_account(void);
/* Return a number that stands for all that it has been told so far. */
word mark_accounts(void);
/* Seconds spent on waiting for plans. */
extern double planning_seconds;

/* bursts.c */

void watch_for(word launches), watch_afresh(void);
/* Unless a burst starts with its region, let a step pass first: its arrays are older than what the pool has told. */
void put_off_burst(void);
/* Whether there is a plan, or launches are being looked at to find one. */
bool may_fuse_soon(void);
/* Whether a launch can pass without the lock, since nothing could be held and nobody is watching. */
bool is_passive(void);
/* Keep the next few launches from passing unseen. */
void expect_a_new_kernel(void);
/* Count the reasons to look at every launch: a burst, a capture, or a plan. */
void note_interest(int change);
/* Count a launch, and show an entry if a burst is under way. One starts at a launch that no plan wanted. */
void show_entry(lane *, const entry *, bool is_held);
void tell_of(enum news, const word *fields, size_t field_bytes, const entry *, size_t count);
word launch_count(void);

/* plans.c */

typedef struct plan plan;

/* A node of a context's trie: some entries in a row. */
typedef struct node {
    shape shape;
    struct node *parent, *children, *sibling;
    plan *plans;
    word live_plans, live_stretches, live_below;
    word pauses, arrivals;
} node;

static inline node *root_of(const lane *on) { return on->context->roots[!!(settings & WAITS)]; }
node *child_of(const node *, const shape *);
/* Run a plan for the first entries of a lane, if it is right for them. Return how many it ran. */
size_t run_plan(lane *, plan *);
/* The same for any plan of a node, or only for those that look ahead. */
size_t run_a_plan_of(lane *, const node *, bool only_stretches);
plan *plan_with_id(word id);
bool has_trials(void);
void add_function(const word *fields, size_t size), add_plan(const word *fields, size_t size);
void add_way(const word *fields, size_t size), set_turns(const word *fields, size_t size);

/* checks.c */

/* The bytes from `start` to `stop` behind an address, as far as they are in its allocation. */
typedef struct {
    word address;
    const kfuse_allocation *in;
    int64_t start, stop;
} extent;

void save_span(const lane *, word check, const extent *);
void undo_spans(const lane *), compare_spans(const lane *);

/* timings.c */

enum timed { TIMED_WAY, TIMED_KERNEL, TIMED_GRAPH };
typedef struct timing timing;

timing *start_timing(context *, word stream, enum timed, word id, word detail);
void mark(timing *);
void end_timing(timing *);
/* Tell the session the times that are known. Return whether others are still to come. */
bool collect_timings(void);
/* The same, but give up on those. */
void end_timings(void);
/* Keep the host from running far ahead of a plan's first times, with launches that then run as written. */
void await_times(const lane *, word patience);
bool has_timed_events(void);
handler on_event_record, on_elapsed_time;

/* waits.c */

/* Note work on a lane, or with NULL anything else. A wait that is owed is made now, unless it can still be put off. */
void note_work(lane *, unsigned reach);
/* Whether the host may be about to see what earlier work has done, with no other call than a wait. */
bool has_visible_work(void);
/* Stand in for a call's wait for the device. What a lane holds stays held, but comes before all other work. */
void put_off_wait(lane *, bool is_for_the_context);
/* Make up for a wait that was put off, but for what is still held. */
void wait_for_submitted_work(void);
handler on_wait;
enum { FOR_A_STREAM, FOR_THE_CONTEXT, FOR_A_CONTEXT };

/* nodes.c */

enum { KERNEL_NODE, COPY_NODE, FILL_NODE, ALLOCATION_NODE = 10, FREE_NODE };

/* The driver's CUDA_KERNEL_NODE_PARAMS_v2. */
typedef struct {
    launch launch;
    word kernel, context;
} kernel_node;

/* Return what a call lists of a graph or a node, if it can. It cannot where an edge is of a special kind. */
bool list(buffer *items, int index, word of);
/* Return all nodes, chain by chain, with a 0 behind each chain. */
buffer chains_of(word graph);
int kind_of(word node);
bool read_kernel_node(kernel_node *, word node);
/* Return whether the entry is complete. Its kernel is FREE if the node is no launch at all, and WHOLE_GRAPH if
 * the graph is a queue's. */
bool enter_node(any_entry *, word node, context *);

/* overlays.c */

typedef struct overlay overlay;

/* Return NULL unless the graph allocates or frees memory. `stand_in` becomes a graph with its chains of kernels. */
overlay *new_overlay(word instance, word original, word *stand_in);
/* Have a chain of kernels take the place of some nodes of the stand-in. It keeps `chain`, even if it cannot. */
bool cover(overlay *, const word *nodes, size_t count, word chain);
/* For the instance's later launches. Return false if that fails, and they are as the program made them. */
bool switch_overlay(overlay *, bool is_on);
void drop_overlay(overlay *, bool is_context_gone);
handler on_graph_end;

/* graphs.c */

void decide_on_twin(const word *fields, size_t size);
word scratch_of_twins(const context *);
void drop_twins_with_scratch(void);
/* Restore the program's instances, before a call that may take their kernels or their context away. */
void switch_overlays_off(void);
/* In a forked child, which does not have the threads that were making them. */
void forget_graph_launches(void);
handler on_instantiate, on_graph_launch, on_graph_change;

/* regions.c */

/* Return whether an entry of a region's opening has become one of its lane's early ones. */
bool put_off(lane *, const entry *, bool is_complete);
/* Return whether a lane's early entries wait for their plan, and if so, have their kernels described. */
bool starts_waiting(const lane *);
void note_answer(const word *fields, size_t size);
/* Return the user's file and line for a while after `want_lines`. It may run Python, so it must not have the lock. */
const char *find_line(void);
void want_lines(void);

/* mail.c */

void read_mail(void);
/* Read mail until some has come of one kind. Return false if the session is gone. */
bool await(enum order);
void await_briefly(enum order, long microseconds);

#endif
