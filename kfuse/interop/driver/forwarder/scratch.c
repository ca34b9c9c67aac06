/* The memory that plans borrow for second copies of arrays. A lane keeps its own until the program needs the room.
 *
 * Freeing waits for the whole GPU, so scratch that is no longer wanted is only retired, until the program waits itself.
 */
#include "forwarder.h"

typedef struct scratch {
    word address, size;
    context *context;
    struct scratch *next;
} scratch;

static scratch *retired;

bool has_scratch(lane *on, word size) {
    if (size <= on->scratch_bytes) return true;
    if (on->account && on->scratch) return false; /* a graph has its address */
    retire_scratch(on);
    if (DRIVER(cuMemAlloc_v2, &on->scratch, size)) on->scratch = size = 0;
    on->scratch_bytes = size;
    return size;
}

void retire_scratch(lane *of) {
    if (of->scratch)
        retired = duplicate(&(scratch){of->scratch, of->scratch_bytes, of->context, retired}, sizeof *retired);
    of->scratch = of->scratch_bytes = 0;
}

bool free_retired(const context *in) {
    bool has_freed = false;
    for (scratch **link = &retired, *each; (each = *link);) {
        if (in && each->context != in) {
            link = &each->next;
            continue;
        }
        bool is_pushed = !each->context->is_gone && push_context(each->context);
        has_freed |= !each->context->is_gone && !DRIVER(cuMemFree_v2, each->address);
        pop_context(is_pushed);
        *link = each->next, free(each);
    }
    return has_freed;
}

word retired_bytes(const context *in) {
    word total = 0;
    for (scratch *each = retired; each; each = each->next) total += each->context == in ? each->size : 0;
    return total;
}
