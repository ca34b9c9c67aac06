/* Reads a CUDA graph: its chains of nodes, and each node as an entry. */
#include "forwarder.h"

/* The driver's CUDA_MEMSET_NODE_PARAMS and CUDA_MEMCPY3D. */
typedef struct {
    word target, pitch;
    uint32_t value, element;
    word width, height;
} fill_node;

typedef struct {
    struct side {
        word x, y, z, level;
        uint32_t kind;
        word host, device, array, reserved, pitch, height;
    } source, target;
    word width, height, depth;
} copy_node;

bool list(buffer *items, int index, word of) {
    word count = 0;
    items->size = 0;
    if (pass(&(call){index, {of, 0, (word)&count}, {0}})) return false;
    return !count || !pass(&(call){index, {of, (word)extend(items, count * sizeof(word)), (word)&count}, {0}});
}

/* Return the node that a call lists, or 0 unless it lists exactly one. */
static word sole_neighbour(int index, word node) {
    buffer found = {0};
    word result = list(&found, index, node) && found.size == sizeof(word) ? *(word *)found.data : 0;
    discard(&found);
    return result;
}

static word next_in_chain(word node) {
    word next = sole_neighbour(INDEX_cuGraphNodeGetDependentNodes, node);
    return next && sole_neighbour(INDEX_cuGraphNodeGetDependencies, next) ? next : 0;
}

buffer chains_of(word graph) {
    buffer nodes = {0}, chains = {0};
    if (!list(&nodes, INDEX_cuGraphGetNodes, graph)) nodes.size = 0;
    for (size_t k = 0; k < nodes.size / sizeof(word); k++) {
        word node = ((word *)nodes.data)[k], before = sole_neighbour(INDEX_cuGraphNodeGetDependencies, node);
        if (before && next_in_chain(before)) continue;
        for (; node; node = next_in_chain(node)) append(&chains, &node, sizeof node);
        append(&chains, &node, sizeof node);
    }
    discard(&nodes);
    return chains;
}

static word start_of(const struct side *side) {
    return (side->kind == DEVICE || side->kind == UNIFIED) && !side->z ? side->device + side->y * side->pitch + side->x
                                                                       : 0;
}

int kind_of(word node) {
    int kind = -1;
    if (node) DRIVER(cuGraphNodeGetType, node, &kind);
    return kind;
}

static bool read_launch(kernel_node *found, word node) {
    *found = (kernel_node){0};
    if (DRIVER(cuGraphKernelNodeGetParams_v2, node, found)) return false;
    if (found->launch.parameters) found->launch.extra = NULL;
    return true;
}

bool read_kernel_node(kernel_node *found, word node) {
    return kind_of(node) == KERNEL_NODE && read_launch(found, node);
}

bool enter_node(any_entry *made, word node, context *in) {
    int kind = kind_of(node);
    kernel_node launched;
    fill_node fill;
    copy_node copy;
    made->entry.shape = (shape){.kernel = FREE};
    if (kind == KERNEL_NODE && read_launch(&launched, node)) {
        bool is_ours = !launched.context || launched.context == in->handle;
        if (!launched.launch.handle) launched.launch.handle = launched.kernel;
        if (is_own_kernel(launched.launch.handle)) return made->entry.shape.kernel = WHOLE_GRAPH, false;
        return enter_launch(made, &launched.launch, is_ours ? find_kernel(launched.launch.handle, in) : NULL);
    }
    if (kind == FILL_NODE && !DRIVER(cuGraphMemsetNodeGetParams, node, &fill))
        return enter_fill(made, in, fill.target, fill.pitch, fill.value, fill.element, fill.width, fill.height);
    return kind == COPY_NODE && !DRIVER(cuGraphMemcpyNodeGetParams, node, &copy) && copy.depth == 1 &&
           enter_copy(made, in, start_of(&copy.target), copy.target.pitch, start_of(&copy.source), copy.source.pitch,
                      copy.width, copy.height);
}
