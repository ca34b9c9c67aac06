/* Launches become entries, if they are certain to be valid. Any other gets the driver's own answer, at the call. */
#include "forwarder.h"

enum { BUFFER_POINTER = 1, BUFFER_SIZE = 2 }; /* the keys in `extra` */

/* The driver's CUlaunchConfig. */
typedef struct {
    uint32_t grid[3], block[3], shared_bytes;
    word stream, attributes;
    uint32_t attribute_count;
} configuration;

static bool is_valid(const launch *given, const kernel *of) {
    static const uint32_t MOST_BLOCKS[] = {0x7FFFFFFF, 65535, 65535}, MOST_THREADS[] = {1024, 1024, 64};
    for (int axis = 0; axis < 3; axis++) {
        if (given->grid[axis] - 1 >= MOST_BLOCKS[axis] || given->block[axis] - 1 >= MOST_THREADS[axis]) return false;
        if (of->required_block[axis] && given->block[axis] != of->required_block[axis]) return false;
    }
    int most = 0;
    if (given->shared_bytes) DRIVER(cuFuncGetAttribute, &most, MOST_DYNAMIC_SHARED_BYTES, of->function);
    return given->shared_bytes <= (uint32_t)most &&
           given->block[0] * given->block[1] * given->block[2] <= of->most_threads;
}

static bool copy_arguments(char *to, const launch *given, const kernel *of) {
    const parameter *parameters = (const parameter *)of->parameters.data;
    if (given->extra) {
        const void *packed = NULL;
        size_t size = 0;
        for (void **item = given->extra; *item; item += 2) {
            if ((word)*item == BUFFER_POINTER) packed = item[1];
            else if ((word)*item == BUFFER_SIZE && item[1]) size = *(size_t *)item[1];
            else return false;
        }
        if (given->parameters || !packed || size < of->parameter_bytes || size > padded(of->parameter_bytes))
            return false;
        memcpy(to, packed, of->parameter_bytes);
        return true;
    }
    for (size_t k = 0; k < of->parameters.size / sizeof *parameters; k++) {
        if (!given->parameters || !given->parameters[k]) return false;
        memcpy(to + parameters[k].offset, given->parameters[k], parameters[k].size);
    }
    return true;
}

bool enter_launch(any_entry *made, const launch *given, const kernel *of) {
    entry *each = &made->entry;
    each->shape.kernel = of ? of->id : UNKNOWN_KERNEL, each->shape.shared_bytes = given->shared_bytes;
    each->size = each->time = 0;
    memcpy(each->shape.grid, given->grid, sizeof given->grid);
    memcpy(each->shape.block, given->block, sizeof given->block);
    if (!of || !of->has_layout || !is_valid(given, of)) return false;
    if (!copy_arguments(memset(made->room + sizeof *each, 0, padded(of->parameter_bytes)), given, of)) return false;
    add_variables(made, of);
    return true;
}

void add_variables(any_entry *made, const kernel *of) {
    size_t size = padded(of->parameter_bytes);
    if (of->variables.size) memcpy(made->room + sizeof(entry) + size, of->variables.data, of->variables.size);
    made->entry.size = size + of->variables.size;
}

static int take(const call *called, const launch *given, word stream, bool is_plain) {
    any_entry made;
    const char *line = find_line();
    lock();
    lane *on = is_own_kernel(given->handle) ? NULL : find_lane(stream_of(called, stream));
    if (!on) {
        context *in = current_context();
        if (in) find_kernel(given->handle, in); /* a graph that is being captured will name it */
        unlock();
        return pass_unseen(called, stream);
    }
    kernel *of = find_kernel(given->handle, on->context);
    if (settings & WAITS && of && of->has_layout && !of->is_described && is_plain)
        wait_for_descriptions(&(word){of->id}, 1);
    return dispatch(called, on, &made.entry, enter_launch(&made, given, of) && is_plain, line);
}

/* The variant is true for a cooperative launch, which has no `extra`. */
int on_launch(const call *called, int is_cooperative) {
    const word *at = called->at;
    if (is_passive()) return pass_unseen(called, at[8]);
    launch given = {at[0],
                    {(uint32_t)at[1], (uint32_t)at[2], (uint32_t)at[3]},
                    {(uint32_t)at[4], (uint32_t)at[5], (uint32_t)at[6]},
                    (uint32_t)at[7],
                    (void **)at[9],
                    is_cooperative ? NULL : (void **)at[10]};
    return take(called, &given, at[8], !is_cooperative);
}

int on_launch_ex(const call *called, int variant) {
    const configuration *its = (const configuration *)called->at[0];
    if (!its) return on_unknown(called, variant);
    if (is_passive()) return pass_unseen(called, its->stream);
    launch given = {called->at[1], {0}, {0}, its->shared_bytes, (void **)called->at[2], (void **)called->at[3]};
    memcpy(given.grid, its->grid, sizeof given.grid);
    memcpy(given.block, its->block, sizeof given.block);
    return take(called, &given, its->stream, !its->attribute_count);
}
