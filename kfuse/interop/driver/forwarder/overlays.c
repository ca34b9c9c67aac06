/* The twin of a graph that allocates memory, as one does that has captured cuBLAS.
 *
 * CUDA neither clones such a graph nor instantiates it twice. So the program's own instance is edited: the first nodes
 * of a run get the fused kernels, and the others are disabled. That takes the nodes of the original graph, which cannot
 * lose any, but which the program may change or destroy. So it is copied at once, and destroyed only with the overlay.
 */
#include "forwarder.h"

/* A node of the original, and those that have its two launches. Without `fused`, it is disabled. */
typedef struct {
    word node, written, fused;
} patch;

struct overlay {
    word instance, original;
    bool is_on, is_abandoned;
    buffer patches, chains;
    map originals; /* by the stand-in's nodes */
};

static map by_original;

/* Return its first number, or with `is_size` the product of three. No node has one that the driver does not know. */
static word attribute_of(word node, int attribute, bool is_size) {
    _Alignas(word) uint32_t value[16] = {0};
    DRIVER(cuGraphKernelNodeGetAttribute, node, attribute, value);
    return is_size ? (word)value[0] * value[1] * value[2] : value[0];
}

/* A node keeps its edges and its attributes whatever its kernel, so all must be plain. */
static bool is_plain(word node) {
    enum { COOPERATIVE = 2, CLUSTER_DIMENSION = 4, DEVICE_UPDATABLE = 13 };
    if (attribute_of(node, COOPERATIVE, false) || attribute_of(node, DEVICE_UPDATABLE, false)) return false;
    if (attribute_of(node, CLUSTER_DIMENSION, true) > 1) return false;
    buffer others = {0};
    bool has_plain_edges = list(&others, INDEX_cuGraphNodeGetDependencies, node) &&
                           list(&others, INDEX_cuGraphNodeGetDependentNodes, node);
    discard(&others);
    return has_plain_edges;
}

/* Any other node ends a chain. One with dynamic shared memory could not be restored under a lower limit. */
static void copy_kernels(overlay *to, word stand_in, const word *nodes, size_t count) {
    for (word k = 0, last = 0, added; k < count; k++) {
        kernel_node launched;
        bool is_copied = read_kernel_node(&launched, nodes[k]) && !launched.launch.shared_bytes && is_plain(nodes[k]) &&
                         !DRIVER(cuGraphAddKernelNode_v2, &added, stand_in, last ? &last : NULL, !!last, &launched);
        if ((last = is_copied ? added : 0)) put(&to->originals, added, 0, (void *)nodes[k]);
    }
}

overlay *new_overlay(word instance, word original, word *stand_in) {
    overlay *added = NULL;
    buffer chains = chains_of(original);
    const word *nodes = (const word *)chains.data;
    size_t count = chains.size / sizeof *nodes, k = 0;
    while (k < count && kind_of(nodes[k]) != ALLOCATION_NODE && kind_of(nodes[k]) != FREE_NODE) k++;
    if (k < count && !DRIVER(cuGraphCreate, stand_in, 0)) {
        added = duplicate(&(overlay){.instance = instance, .original = original}, sizeof *added);
        copy_kernels(added, *stand_in, nodes, count);
        put(&by_original, original, 0, added);
    }
    discard(&chains);
    return added;
}

bool cover(overlay *of, const word *nodes, size_t count, word chain) {
    buffer listed = chains_of(chain);
    const word *fused = (const word *)listed.data;
    size_t length = listed.size ? listed.size / sizeof *fused - 1 : 0;
    bool fits = length && length <= count;
    append(&of->chains, &chain, sizeof chain);
    for (size_t k = 0; fits && k < count; k++) {
        patch added = {(word)get(&of->originals, nodes[k], 0), nodes[k], k < length ? fused[k] : 0};
        if ((fits = k >= length || kind_of(fused[k]) == KERNEL_NODE)) append(&of->patches, &added, sizeof added);
    }
    discard(&listed);
    return fits;
}

static int apply(const overlay *of, const patch *each, bool is_on) {
    kernel_node launched;
    if (!each->fused) return DRIVER(cuGraphNodeSetEnabled, of->instance, each->node, !is_on);
    if (!read_kernel_node(&launched, is_on ? each->fused : each->written)) return NOT_FOUND;
    return DRIVER(cuGraphExecKernelNodeSetParams_v2, of->instance, each->node, &launched);
}

bool switch_overlay(overlay *of, bool is_on) {
    const patch *patches = (const patch *)of->patches.data;
    size_t count = of->patches.size / sizeof *patches, applied = of->is_on ? count : 0;
    while (is_on && applied < count && !apply(of, &patches[applied], true)) applied++;
    of->is_on = is_on && applied == count;
    while (!of->is_on && applied) defer_error(apply(of, &patches[--applied], false));
    return of->is_on == is_on;
}

void drop_overlay(overlay *of, bool is_context_gone) {
    if (!is_context_gone) switch_overlay(of, false);
    for (size_t at = 0; at < of->chains.size && !is_context_gone; at += sizeof(word))
        DRIVER(cuGraphDestroy, *(word *)(of->chains.data + at));
    if (of->is_abandoned && !is_context_gone) DRIVER(cuGraphDestroy, of->original);
    if (get(&by_original, of->original, 0) == of) put(&by_original, of->original, 0, NULL);
    discard(&of->patches), discard(&of->chains), free(of->originals.slots), free(of);
}

int on_graph_end(const call *called, int variant) {
    lock();
    overlay *of = get(&by_original, called->at[0], 0);
    if (of) of->is_abandoned = true, put(&by_original, of->original, 0, NULL);
    unlock();
    return of ? with_deferred_error(SUCCESS) : on_unknown(called, variant);
}
