/* Sends a call to the server, and follows its orders until it has the result. */
#define _GNU_SOURCE
#include "link.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "../../driver/forwarder/sockets.h"

enum { RETURN, REPLY, STORE, READ, WRITE, RESERVE, PROTECT, PRINT, PUSH, POP, CALL_BACK };
enum { MOST_CONTEXTS = 256 };

typedef struct {
    char name[64];
    Word context, thread, is_per_thread, arguments[MOST_ARGUMENTS];
} Request;

typedef struct {
    Word kind, subject, operands[3];
} Order;

static pthread_mutex_t lock = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP; /* a signal's handler may call `exit` */
static atomic_int connection = -1;
static int arena = -1;
static atomic_int refusal; /* what every call returns, once there can be no server */

static _Thread_local Word contexts[1 + MOST_CONTEXTS], depth; /* a stack, which stands on a null */

bool is_connected(void) { return connection >= 0; }

Word current_context(void) { return contexts[depth]; }

/* Move all the bytes, to the server or from it. */
static bool exchange(void *bytes, size_t size, bool sends) {
    for (char *rest = bytes; size;) {
        ssize_t done = sends ? send(connection, rest, size, MSG_NOSIGNAL) : recv(connection, rest, size, 0);
        if (done > 0) rest += done, size -= (size_t)done;
        else if (!done || errno != EINTR) return false;
    }
    return true;
}

/* The system copies, so a bad address is an error and no crash. A read avoids libc, where a sanitizer would object that
 * the search for the end of a string goes past it. */
static bool copy(Word address, Word offset, Word size, bool reads) {
    while (size) {
        long done = reads ? syscall(SYS_pwrite64, arena, address, size, offset)
                          : pread(arena, (void *)address, size, (off_t)offset);
        if (done > 0) address += (Word)done, offset += (Word)done, size -= (Word)done;
        else if (!done || errno != EINTR) return false;
    }
    return true;
}

static Word reserve(Word size) {
    void *start = mmap(NULL, size, PROT_NONE, MAP_SHARED | MAP_NORESERVE, arena, 0);
    if (start == MAP_FAILED) return 0;
    madvise(start, size, MADV_DONTDUMP);
    return (Word)start;
}

/* Return zero if it cannot be done. */
static Word obey(const Order *order) {
    void *address = (void *)order->subject;
    Word size = order->operands[0], other = order->operands[1];
    switch (order->kind) {
    case STORE: memcpy(address, &other, size); break;
    case READ:
    case WRITE: return copy(order->subject, other, size, order->kind == READ);
    case RESERVE: return reserve(size);
    case PROTECT: return !mprotect(address, size, (int)other);
    case PRINT: fwrite(address, 1, size, other == STDOUT_FILENO ? stdout : stderr); break;
    case PUSH: return depth < MOST_CONTEXTS && (contexts[++depth] = order->subject);
    case POP: depth -= depth > 0; break;
    }
    return 1;
}

static int converse(Request *request, Order *callback) {
    Word outcome = 1;
    Order order;
    for (bool is_up = exchange(request, sizeof *request, true); is_up && exchange(&order, sizeof order, false);) {
        if (order.kind == RETURN) return (int)order.subject;
        if (order.kind == CALL_BACK) *callback = order;
        else if (order.kind == REPLY) is_up = exchange(&outcome, sizeof outcome, true), outcome = 1;
        else if (outcome) outcome = obey(&order);
    }
    fputs("kfuse: the emulated device has died. On cpu a kernel's wild access does that; sim says where\n", stderr);
    return refusal = ILLEGAL_ADDRESS;
}

/* As with a GPU, a forked child cannot go on with its parent's driver. Nor may it keep the server alive. */
static void disown(void) {
    refusal = NOT_INITIALIZED;
    close(atomic_exchange(&connection, -1));
    close(arena);
}

static bool send_arena(int server) {
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof arena)] = {0}, byte = 0;
    struct iovec part = {&byte, 1};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
    message.msg_control = control, message.msg_controllen = sizeof control;
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    header->cmsg_len = CMSG_LEN(sizeof arena), header->cmsg_level = SOL_SOCKET, header->cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(header), &arena, sizeof arena);
    return sendmsg(server, &message, MSG_NOSIGNAL) == 1;
}

static int open_connection(void) {
    const char *name = getenv("KFUSE_EMULATOR");
    int server = name ? kfuse_connect(name) : -1;
    if (server < 0) return NO_DEVICE;
    int low = memfd_create("kfuse", MFD_CLOEXEC);
    arena = fcntl(low, F_DUPFD_CLOEXEC, server);
    close(low);
    if (!send_arena(server)) return close(server), NO_DEVICE;
    pthread_atfork(NULL, NULL, disown);
    connection = server;
    return SUCCESS;
}

int call(const char *name, bool is_per_thread, const Word arguments[MOST_ARGUMENTS]) {
    Request request = {.context = current_context(), .thread = (Word)&depth, .is_per_thread = is_per_thread};
    strncpy(request.name, name, sizeof request.name - 1);
    memcpy(request.arguments, arguments, sizeof request.arguments);
    if (refusal) return refusal; /* before the lock, which a fork may have caught held */
    if (pthread_mutex_lock(&lock)) return NOT_PERMITTED;
    if (!refusal && !is_connected()) refusal = open_connection();
    Order callback = {0};
    int status = refusal ? refusal : converse(&request, &callback);
    pthread_mutex_unlock(&lock);
    const Word *words = callback.operands;
    if (callback.subject) ((void (*)(Word, Word, Word))callback.subject)(words[0], words[1], words[2]);
    return status;
}

__attribute__((destructor)) static void finish(void) {
    if (is_connected()) call("kfuse_exit", false, (Word[MOST_ARGUMENTS]){0});
}
