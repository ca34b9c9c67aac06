/* The program's end of the link to its server. link.py is the other end, and describes it. */
#ifndef KFUSE_EMULATOR_LINK_H
#define KFUSE_EMULATOR_LINK_H

#include <stdbool.h>
#include <stdint.h>

typedef uint64_t Word;

enum { MOST_ARGUMENTS = 11 };
enum { SUCCESS, INVALID_VALUE, NOT_INITIALIZED = 3, NO_DEVICE = 100, NOT_FOUND = 500 };
enum { ILLEGAL_ADDRESS = 700, NOT_PERMITTED = 800 };

#pragma GCC visibility push(hidden)

/* Have the server answer a call. With `is_per_thread`, the null stream is the calling thread's own. */
int call(const char *name, bool is_per_thread, const Word arguments[MOST_ARGUMENTS]);
bool is_connected(void);
Word current_context(void);

#pragma GCC visibility pop

#endif
