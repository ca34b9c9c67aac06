/* The forwarder's life: its start, its lock, its timer, and forks and exits. */
#include "forwarder.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

enum { TICK_NANOSECONDS = 100000, TICKS_BEFORE_SLEEP = 1000, FIRST_BURST = 1100 };

atomic_uint settings;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static atomic_int deferred_error;
static pthread_once_t once = PTHREAD_ONCE_INIT;
static _Thread_local bool is_inside;
static sem_t alarm_bell;
static bool is_asleep = true, is_needed;

void lock(void) {
    is_inside = true;
    pthread_mutex_lock(&mutex);
    if (has_mail()) read_mail();
}

void unlock(void) {
    pthread_mutex_unlock(&mutex);
    is_inside = false;
}

bool is_interrupted(void) { return is_inside; }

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

void wake_timer(void) {
    if (is_asleep) sem_post(&alarm_bell);
    is_asleep = false, is_needed = true;
}

/* It goes on ticking for a while, since waking it would cost every block of launches a system call. */
static void *keep_ticking(void *none) {
    for (int idle = TICKS_BEFORE_SLEEP;;) {
        if (idle == TICKS_BEFORE_SLEEP) {
            while (sem_wait(&alarm_bell)) {}
            DRIVER(cuThreadExchangeStreamCaptureMode, &(int){2}); /* relaxed, so that it breaks nobody's capture */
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
    disown_channel();
    unlock();
}

/* Return the name of the session's socket, or NULL. */
static const char *read_settings(unsigned *flags, int *command) {
    const char *text = getenv("KFUSE_FORWARDER");
    int length = 0;
    return text && sscanf(text, "%u:%d:%n", flags, command, &length) == 2 && length ? text + length : NULL;
}

static void start(void) {
    unsigned flags;
    const char *name = read_settings(&flags, &(int){0});
    if (!name || !open_channel(name)) return;
    if (sem_init(&alarm_bell, 0, 0) || !start_thread(keep_ticking)) return;
    pthread_atfork(before_fork, unlock, in_the_child);
    lock();
    watch_for(flags & WAITS ? 0 : FIRST_BURST);
    settings = flags | WATCHES;
    unlock();
}

int on_init(const call *called, int variant) {
    pthread_once(&once, start); /* first, so that the session gets ready meanwhile */
    return on_harmless(called, variant);
}

static void stop_holding(void) {
    if (is_interrupted()) return;
    lock();
    interrupt_all(INTERRUPTED, NULL);
    end_timings();
    settings &= ~(unsigned)(FUSES | WAITS | SKIPS_SYNCS);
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
        pthread_once(&once, start); /* its caller takes a missing report for a crash */
    if (is_interrupted() || !settings) return;
    lock();
    tell(EXIT, NULL, 0, NULL, 0);
    if (settings & (REPORTS | LOGS)) await(FAREWELL);
    drain_channel();
    settings = 0;
    unlock();
}
