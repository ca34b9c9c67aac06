#define _GNU_SOURCE
#include "channel.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>

#include "sockets.h"

enum { MOST_UNSENT = 512 << 20, MOST_SPARE = 1 << 20, GATHERING_MICROSECONDS = 2000, DRAINING_MICROSECONDS = 50000 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t to_send = PTHREAD_COND_INITIALIZER, progress = PTHREAD_COND_INITIALIZER;
static buffer outbox, inbox;
static bool is_urgent, is_sending, is_idle;
static atomic_bool is_open, is_unread;
static int socket_number = -1;
static ino_t socket_inode;
static pid_t starter;

/* A program may close all its files, and then get the same number for one of its own. */
static bool is_ours(void) {
    struct stat found;
    return !fstat(socket_number, &found) && S_ISSOCK(found.st_mode) && found.st_ino == socket_inode;
}

static void cut(void) {
    is_open = false;
    is_unread = true;
    discard(&outbox);
    pthread_cond_broadcast(&progress);
    pthread_cond_broadcast(&to_send);
}

static bool transfer(char *data, size_t size, bool sends) {
    while (size && is_ours()) {
        ssize_t done = sends ? send(socket_number, data, size, MSG_NOSIGNAL) : recv(socket_number, data, size, 0);
        if (done <= 0 && (!done || errno != EINTR)) break;
        if (done > 0) data += done, size -= (size_t)done;
    }
    return !size;
}

static struct timespec in_microseconds(long count) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    long nanoseconds = now.tv_nsec + 1000 * count;
    return (struct timespec){now.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
}

/* A program that keeps telling has neither to wake this thread, nor to grow the outbox. */
static void *keep_sending(void *none) {
    buffer spare = {0};
    pthread_mutex_lock(&mutex);
    while (is_open) {
        struct timespec until = in_microseconds(GATHERING_MICROSECONDS);
        while (is_open && !is_urgent && !pthread_cond_timedwait(&to_send, &mutex, &until)) {}
        if (!outbox.size) {
            for (is_idle = true; is_open && !outbox.size;) pthread_cond_wait(&to_send, &mutex);
            continue;
        }
        buffer taken = outbox;
        outbox = spare, is_urgent = false, is_sending = true;
        pthread_mutex_unlock(&mutex);
        bool is_sent = transfer(taken.data, taken.size, true);
        spare = taken, spare.size = 0;
        if (spare.room > MOST_SPARE) discard(&spare);
        pthread_mutex_lock(&mutex);
        is_sending = false;
        pthread_cond_broadcast(&progress);
        if (!is_sent) cut();
    }
    pthread_mutex_unlock(&mutex);
    discard(&spare);
    return none;
}

static void *keep_receiving(void *none) {
    buffer body = {0};
    if (starter) waitpid(starter, NULL, 0); /* it leaves the session behind, as nobody's child */
    for (header head; transfer((char *)&head, sizeof head, false); body.size = 0) {
        if (!transfer(extend(&body, padded(head.size)), padded(head.size), false)) break;
        pthread_mutex_lock(&mutex);
        append(&inbox, &head, sizeof head);
        append(&inbox, body.data, body.size);
        is_unread = true;
        pthread_cond_broadcast(&progress);
        pthread_mutex_unlock(&mutex);
    }
    discard(&body);
    pthread_mutex_lock(&mutex);
    cut();
    pthread_mutex_unlock(&mutex);
    return none;
}

bool start_thread(void *(*run)(void *)) {
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool has_started = !pthread_create(&thread, NULL, run, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (has_started) pthread_detach(thread);
    return has_started;
}

void open_channel(void) { is_open = true; }

static bool use(int number) {
    struct stat found;
    if (number >= 0 && !fstat(number, &found)) {
        setsockopt(number, SOL_SOCKET, SO_SNDBUF, &(int){8 << 20}, sizeof(int)); /* the session may start late */
        socket_number = number, socket_inode = found.st_ino;
        if (start_thread(keep_sending) && start_thread(keep_receiving)) return true;
    }
    pthread_mutex_lock(&mutex);
    cut();
    pthread_mutex_unlock(&mutex);
    return false;
}

bool connect_to(const char *name) { return use(kfuse_connect(name)); }

bool start_session(char *const *command) {
    int ends[2], ours = -1;
    posix_spawn_file_actions_t files;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) return use(-1);
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, ends[1], STDIN_FILENO);
    if (!posix_spawn(&starter, *command, &files, NULL, command, environ)) ours = fcntl(ends[0], F_DUPFD_CLOEXEC, 200);
    posix_spawn_file_actions_destroy(&files);
    close(ends[0]), close(ends[1]);
    return use(ours);
}

bool is_started(void) { return socket_number >= 0; }

void disown_channel(void) {
    if (is_open && is_ours()) close(socket_number);
    is_open = is_unread = false;
}

bool is_cut(void) { return !is_open; }

void compose(buffer *to, enum news kind, const word *fields, size_t field_bytes, const void *data, size_t size) {
    append(to, &(header){kind, (uint32_t)(field_bytes + size)}, sizeof(header));
    append(to, fields, field_bytes);
    append(to, data, size);
    append(to, &(word){0}, padded(size) - size);
}

static void send_soon(void) {
    if (outbox.size > MOST_UNSENT) cut();
    if (is_idle) pthread_cond_signal(&to_send);
    is_idle = false;
}

void tell(enum news kind, const word *fields, size_t field_bytes, const void *data, size_t size) {
    if (!is_open) return;
    pthread_mutex_lock(&mutex);
    compose(&outbox, kind, fields, field_bytes, data, size);
    send_soon();
    pthread_mutex_unlock(&mutex);
}

void tell_all(const buffer *messages) {
    if (!is_open || !messages->size) return;
    pthread_mutex_lock(&mutex);
    append(&outbox, messages->data, messages->size);
    send_soon();
    pthread_mutex_unlock(&mutex);
}

static void hurry(void) {
    is_urgent = outbox.size > 0;
    pthread_cond_signal(&to_send);
}

void drain_channel(void) {
    if (!is_open || !is_started()) return;
    struct timespec until = in_microseconds(DRAINING_MICROSECONDS);
    pthread_mutex_lock(&mutex);
    hurry();
    while (is_open && (outbox.size || is_sending) && !pthread_cond_timedwait(&progress, &mutex, &until)) {}
    pthread_mutex_unlock(&mutex);
}

bool has_mail(void) { return is_unread; }

buffer take_mail(long microseconds) {
    struct timespec until = in_microseconds(microseconds);
    pthread_mutex_lock(&mutex);
    if (microseconds) hurry();
    while (microseconds && is_open && !inbox.size && !pthread_cond_timedwait(&progress, &mutex, &until)) {}
    buffer taken = inbox;
    inbox = (buffer){0}, is_unread = false;
    pthread_mutex_unlock(&mutex);
    return taken;
}
