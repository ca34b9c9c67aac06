/* The forwarder's life: its start, its lock, its timer, and forks and exits. */
#include "forwarder.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

enum { TICK_NANOSECONDS = 100000, TICKS_BEFORE_SLEEP = 1000 };

atomic_uint settings;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static atomic_int deferred_error;
static pthread_once_t once = PTHREAD_ONCE_INIT;
static _Thread_local bool is_inside;
static sem_t alarm_bell;
static bool is_asleep = true, is_needed, is_eager, is_forked;
static unsigned usual;
static char *const *session_command;

void lock(void) {
    is_inside = true;
    pthread_mutex_lock(&mutex);
    if (has_mail()) read_mail();
}

void unlock(void) {
    pthread_mutex_unlock(&mutex);
    is_inside = false;
}

bool is_reentered(void) { return is_inside; }

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

void defer_error(int result) {
    if (result && !deferred_error) deferred_error = result;
}

int with_deferred_error(int result) {
    int earlier = deferred_error ? atomic_exchange(&deferred_error, SUCCESS) : SUCCESS;
    return earlier ? earlier : result;
}

static void *keep_ticking(void *);

void wake_timer(void) {
    static bool has_started;
    if (!has_started && !(has_started = start_thread(keep_ticking))) settings &= ~(unsigned)(FUSES | OPENING);
    if (is_asleep) sem_post(&alarm_bell);
    is_asleep = false, is_needed = true;
}

/* It goes on ticking for a while, since waking it would cost every block of launches a system call. */
static void *keep_ticking(void *none) {
    for (int idle = TICKS_BEFORE_SLEEP;;) {
        if (idle == TICKS_BEFORE_SLEEP) {
            while (sem_wait(&alarm_bell)) {}
            DRIVER(cuThreadExchangeStreamCaptureMode, &(int){RELAXED}); /* so that it breaks nobody's capture */
            idle = 0;
        }
        nanosleep(&(struct timespec){0, TICK_NANOSECONDS}, NULL);
        if (pthread_mutex_trylock(&mutex)) continue; /* the program is making calls */
        bool is_timing = collect_timings(), is_holding = submit_after_pauses();
        idle = is_needed || is_timing || is_holding ? 0 : idle + 1;
        is_needed = false, is_asleep = idle == TICKS_BEFORE_SLEEP;
        unlock();
    }
    return none;
}

static void before_fork(void) {
    lock();
    interrupt_all(INTERRUPTED, "a fork");
}

/* CUDA does not survive a fork, so the child only forwards. */
static void in_the_child(void) {
    settings = 0;
    is_forked = true;
    forget_graph_launches();
    disown_channel();
    unlock();
}

/* Return the name of the session's socket, or NULL. */
static const char *read_settings(unsigned *flags, int *command) {
    const char *text = getenv("KFUSE_FORWARDER");
    int length = 0;
    return text && sscanf(text, "%u:%d:%n", flags, command, &length) == 2 && length ? text + length : NULL;
}

/* For `import kfuse`. Both live on. The driver has not been called yet. */
EXPORTED void kfuse_attach(const char *driver, char *const *command) {
    driver_path = driver, session_command = command;
}

static void expect_kernels(void) { need_session(), tell(EXPECTED, NULL, 0, NULL, 0); }

/* Have the session ready for the first kernel: with its plans from earlier runs, or else with the compiler. */
EXPORTED void kfuse_expect_kernels(void) {
    lock();
    is_eager = true;
    expect_kernels();
    unlock();
}

void need_session(void) {
    if (is_started() || is_cut()) return;
    if (start_session(session_command)) announce_allocations();
    else settings = 0;
}

void switch_to(unsigned flags) {
    if (flags & OPENING && usual & WAITS) flags ^= OPENING | WAITS;
    if (!(usual & (FUSES | IDLE))) flags &= REPORTS;
    if (settings & IDLE) doubt_lanes();
    if (settings) settings = flags ? flags | (usual & (SKIPS_SYNCS | DEFERS_ALL | LOGS | STARTED)) : usual;
}

static void start(void) {
    unsigned flags = IDLE;
    const char *name = session_command ? NULL : read_settings(&flags, &(int){0});
    if ((!name && !session_command) || sem_init(&alarm_bell, 0, 0)) return;
    open_channel();
    if (name && !connect_to(name)) return;
    pthread_atfork(before_fork, unlock, in_the_child);
    lock();
    settings = usual = flags | STARTED;
    if (!(flags & (WAITS | IDLE))) watch_afresh();
    if (is_eager) expect_kernels();
    unlock();
}

void start_once(void) { pthread_once(&once, start); }

int on_init(const call *called, int variant) {
    start_once(); /* first, so that the session gets ready meanwhile */
    return on_harmless(called, variant);
}

static void stop_holding(void) {
    if (is_reentered() || is_forked) return;
    lock();
    interrupt_all(INTERRUPTED, NULL);
    end_timings();
    settings &= ~(unsigned)(FUSES | WAITS | SKIPS_SYNCS | OPENING);
    unlock();
}

/* A handler that is registered after the driver's own runs before that. */
void end_at_exit(void) {
    static bool is_registered;
    if (!is_registered) is_registered = !atexit(stop_holding);
}

/* This comes after the program's own destructors, which may still launch. */
__attribute__((destructor)) static void say_farewell(void) {
    unsigned flags;
    int command;
    if (read_settings(&flags, &command) && flags & DEFERS_ALL && command == getpid())
        start_once(); /* its caller takes a missing report for a crash */
    if (is_reentered() || !settings || !is_started()) return;
    lock();
    tell(EXIT, NULL, 0, NULL, 0);
    if (usual & (REPORTS | LOGS)) await(FAREWELL);
    drain_channel();
    settings = 0;
    unlock();
}
