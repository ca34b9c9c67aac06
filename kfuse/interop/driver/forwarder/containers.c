#include "containers.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct slot {
    word first, second;
    void *value;
    bool is_used;
};

static void *checked(void *memory) {
    if (memory) return memory;
    fputs("kfuse: the host is out of memory\n", stderr);
    abort();
}

void *zeroed(size_t size) { return checked(calloc(1, size ? size : 1)); }

void *duplicate(const void *data, size_t size) { return size ? memcpy(checked(malloc(size)), data, size) : zeroed(0); }

void *extend(buffer *bytes, size_t size) {
    if (!bytes->data || bytes->size + size > bytes->room) {
        bytes->room = 2 * bytes->size + size + 256;
        bytes->data = checked(realloc(bytes->data, bytes->room));
    }
    bytes->size += size;
    return bytes->data + bytes->size - size;
}

void append(buffer *bytes, const void *data, size_t size) {
    if (size) memcpy(extend(bytes, size), data, size);
}

void discard(buffer *bytes) {
    free(bytes->data);
    *bytes = (buffer){0};
}

static struct slot *slot_for(const map *table, word first, word second) {
    for (size_t k = (first * 0x9E3779B97F4A7C15 + second * 0xC2B2AE3D27D4EB4F) >> 32;; k++) {
        struct slot *slot = &table->slots[k & (table->room - 1)];
        if (!slot->is_used || (slot->first == first && slot->second == second)) return slot;
    }
}

void *get(const map *table, word first, word second) {
    return table->room ? slot_for(table, first, second)->value : NULL;
}

/* Keys whose value is NULL are dropped here, so a map does not grow with what was removed from it. */
static void rebuild(map *table) {
    map old = *table;
    size_t live = 0, room = 64;
    for (size_t k = 0; k < old.room; k++) live += old.slots[k].value != NULL;
    while (room < 4 * live) room *= 2;
    *table = (map){zeroed(room * sizeof(struct slot)), live, room};
    for (struct slot *each = old.slots; old.room--; each++)
        if (each->value) *slot_for(table, each->first, each->second) = *each;
    free(old.slots);
}

void put(map *table, word first, word second, void *value) {
    if (2 * table->count >= table->room) rebuild(table);
    struct slot *slot = slot_for(table, first, second);
    table->count += !slot->is_used;
    *slot = (struct slot){first, second, value, true};
}
