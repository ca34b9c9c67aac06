/* Growing bytes and a hash map. Running out of memory for either ends the process. */
#ifndef KFUSE_CONTAINERS_H
#define KFUSE_CONTAINERS_H

#include <stddef.h>
#include <stdint.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define NEW(type) ((type *)zeroed(sizeof(type)))

typedef uint64_t word;

void *zeroed(size_t size);
void *duplicate(const void *data, size_t size);

static inline size_t padded(size_t size) { return (size + 7) & ~(size_t)7; }

typedef struct {
    char *data;
    size_t size, room;
} buffer;

/* Return the start of `size` more bytes. */
void *extend(buffer *, size_t size);
void append(buffer *, const void *data, size_t size);
void discard(buffer *);

/* From pairs of words to pointers. A missing key gives NULL. */
typedef struct {
    struct slot *slots;
    size_t count, room;
} map;

void *get(const map *, word first, word second);
void put(map *, word first, word second, void *value);

#endif
