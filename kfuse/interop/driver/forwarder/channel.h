/* The messages between a process and its session. messages.py has the same kinds and layouts, and says what they mean.
 *
 * Threads of their own move the bytes, so a session that is slow or gone never holds the program up.
 */
#ifndef KFUSE_CHANNEL_H
#define KFUSE_CHANNEL_H

#include <stdbool.h>

#include "containers.h"

enum news {
    CONTEXT,
    MODULE,
    KERNEL,
    ALLOCATION,
    FREED,
    SEEN,
    QUESTION,
    BATCH,
    GRAPH,
    SWITCHED,
    WRITTEN,
    RAN,
    BLAMED,
    TIMES,
    DIFFERENCE,
    DOUBTED,
    LINE,
    MARKED,
    REPORT,
    RECALL,
    EXPECTED,
    EXIT
};
enum order {
    DESCRIPTION,
    FUNCTION,
    PLAN,
    WAY,
    TURNS,
    WATCH,
    SCHEDULE,
    TWIN,
    JUDGEMENT,
    ANSWER,
    RECALLED,
    PRINT,
    FAREWELL
};

/* A message is this, some words, and then some bytes, padded to a whole word. */
typedef struct {
    uint32_t kind, size;
} header;

/* The words of a message, for `tell` and `compose`. */
#define FIELDS(...) (word[]){__VA_ARGS__}, sizeof((word[]){__VA_ARGS__})

/* From now on, what is told is kept for a session. That comes from a daemon's socket, or by running a command. */
void open_channel(void);
bool connect_to(const char *name), start_session(char *const *command);
bool is_started(void);
/* Let go of it in a forked child. */
void disown_channel(void);
bool is_cut(void);

void compose(buffer *, enum news, const word *fields, size_t field_bytes, const void *data, size_t size);
void tell(enum news, const word *fields, size_t field_bytes, const void *data, size_t size);
/* Send messages that were composed before. */
void tell_all(const buffer *);
/* Give what has been told a moment to get out. */
void drain_channel(void);

bool has_mail(void);
/* Return the messages that have come. Wait so long for the first, unless the channel is cut. */
buffer take_mail(long microseconds);

/* Start a detached thread that takes no signals. */
bool start_thread(void *(*)(void *));

#endif
