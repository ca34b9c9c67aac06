/* Graphs. Only the parameters of kernels and copies differ from the driver's. */

#include "runtime.h"

/* cudaMemcpy3DParms */
typedef struct {
    struct side {
        const void *array;
        size_t x, y, z;
        const void *address;
        size_t pitch, width, height;
    } source, target;
    size_t width, height, depth;
    enum direction direction;
} box_copy;

/* Each call that adds a node starts with these. */
#define PLACE_PARAMETERS handle *node, handle graph, const handle *after, size_t count
#define PLACE node, graph, after, count

static int describe_launch(kernel_node *described, const struct launch *given) {
    REQUIRE(given, INVALID_VALUE);
    *described = (kernel_node){*given, NULL, current_context()};
    described->launch.function = NULL;
    return find_kernel(&described->kernel, given->function);
}

static int add_launch(PLACE_PARAMETERS, const struct launch *given) {
    kernel_node described;
    TRY(describe_launch(&described, given));
    return driver.cuGraphAddKernelNode_v2(PLACE, &described);
}

static int change_launch(handle node, const struct launch *given) {
    kernel_node described;
    TRY(describe_launch(&described, given));
    return driver.cuGraphKernelNodeSetParams_v2(node, &described);
}

static int change_launch_in(handle executable, handle node, const struct launch *given) {
    kernel_node described;
    TRY(describe_launch(&described, given));
    return driver.cuGraphExecKernelNodeSetParams_v2(executable, node, &described);
}

static struct side_3d describe_side(const struct side *given) {
    return (struct side_3d){
        .x = given->x, .y = given->y, .z = given->z,
        .host = given->address, .device = given->address, .pitch = given->pitch, .height = given->height,
    };
}

static int add_copy(PLACE_PARAMETERS, const box_copy *given) {
    REQUIRE(given, INVALID_VALUE);
    REQUIRE(!given->source.array && !given->target.array, NOT_SUPPORTED);
    copy_3d box = {
        describe_side(&given->source), describe_side(&given->target), given->width, given->height, given->depth,
    };
    TRY(types_of(given->direction, &box.source.type, &box.target.type));
    return driver.cuGraphAddMemcpyNode(PLACE, &box, current_context());
}

static int add_row_copy(PLACE_PARAMETERS, void *target, const void *source, size_t size, enum direction direction) {
    const struct side from = {.address = source, .pitch = size, .height = 1};
    const struct side to = {.address = target, .pitch = size, .height = 1};
    return add_copy(PLACE, &(box_copy){from, to, size, 1, 1, direction});
}

STREAM_CALL(cudaStreamBeginCapture, (handle stream, int mode), driver.cuStreamBeginCapture_v2(stream, mode))
STREAM_CALL(cudaStreamEndCapture, (handle stream, handle *graph), driver.cuStreamEndCapture(stream, graph))
STREAM_CALL(cudaStreamIsCapturing, (handle stream, int *status), driver.cuStreamIsCapturing(stream, status))

CALL(cudaGraphCreate, (handle *graph, unsigned flags), driver.cuGraphCreate(graph, flags))
CALL(cudaGraphClone, (handle *clone, handle graph), driver.cuGraphClone(clone, graph))
CALL(cudaGraphDestroy, (handle graph), driver.cuGraphDestroy(graph))
CALL(cudaGraphGetNodes, (handle graph, handle *nodes, size_t *count), driver.cuGraphGetNodes(graph, nodes, count))
CALL(cudaGraphNodeGetType, (handle node, int *type), driver.cuGraphNodeGetType(node, type))
CALL(cudaGraphAddDependencies, (handle graph, const handle *from, const handle *to, const void *edges, size_t count),
     driver.cuGraphAddDependencies_v2(graph, from, to, edges, count))

CALL(cudaGraphAddEmptyNode, (PLACE_PARAMETERS), driver.cuGraphAddEmptyNode(PLACE))
CALL(cudaGraphAddKernelNode, (PLACE_PARAMETERS, const struct launch *given), add_launch(PLACE, given))
CALL(cudaGraphAddMemsetNode, (PLACE_PARAMETERS, const void *given),
     driver.cuGraphAddMemsetNode(PLACE, given, current_context()))
CALL(cudaGraphAddMemcpyNode, (PLACE_PARAMETERS, const box_copy *given), add_copy(PLACE, given))
CALL(cudaGraphAddMemcpyNode1D,
     (PLACE_PARAMETERS, void *target, const void *source, size_t size, enum direction direction),
     add_row_copy(PLACE, target, source, size, direction))
CALL(cudaGraphKernelNodeSetParams, (handle node, const struct launch *given), change_launch(node, given))

CALL(cudaGraphInstantiateWithFlags, (handle *executable, handle graph, unsigned long long flags),
     driver.cuGraphInstantiateWithFlags(executable, graph, flags))
CALL(cudaGraphInstantiate, (handle *executable, handle graph, unsigned long long flags),
     driver.cuGraphInstantiateWithFlags(executable, graph, flags))
STREAM_CALL(cudaGraphLaunch, (handle executable, handle stream), driver.cuGraphLaunch(executable, stream))
CALL(cudaGraphExecKernelNodeSetParams, (handle executable, handle node, const struct launch *given),
     change_launch_in(executable, node, given))
CALL(cudaGraphExecUpdate, (handle executable, handle graph, void *outcome),
     driver.cuGraphExecUpdate_v2(executable, graph, outcome))
CALL(cudaGraphExecDestroy, (handle executable), driver.cuGraphExecDestroy(executable))
