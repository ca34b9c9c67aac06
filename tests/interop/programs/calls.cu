// Uses the everyday runtime calls. It prints each expectation that fails, and must print the same when nvcc builds it.

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <thread>
#include <vector>

#define EXPECT(condition) ((condition) ? void() : void(printf("line %d: not %s\n", __LINE__, #condition)))
#define GIVES(call, code) expect_status(call, code, __LINE__)
#define OK(call) GIVES(call, cudaSuccess)

void expect_status(cudaError_t status, cudaError_t expected, int line) {
    if (status != expected) printf("line %d: %s\n", line, cudaGetErrorName(status));
    if (status != cudaSuccess) cudaGetLastError();
}

constexpr int N = 256, BYTES = N * sizeof(int);
constexpr auto UP = cudaMemcpyHostToDevice, DOWN = cudaMemcpyDeviceToHost, ACROSS = cudaMemcpyDeviceToDevice;

namespace tables { __device__ int counts[4] = {1, 2, 3, 4}; }
static __device__ int* remembered;

__global__ void add(int* x, int amount) { x[threadIdx.x] += amount; }
__global__ void add_behind(int* end, int amount) { end[-1 - int(threadIdx.x)] += amount; }
__global__ void reverse_from(int** table, int* out) { out[threadIdx.x] = table[0][N - 1 - threadIdx.x]; }
__global__ void add_disguised(uintptr_t code) { reinterpret_cast<int*>(~code)[N - 1 - threadIdx.x] += threadIdx.x; }
__global__ void add_remembered() { remembered[threadIdx.x] += tables::counts[1]; }
__global__ void say(int number) { printf("device %d\n", number); }
__global__ void rotate(int* x) {
    extern __shared__ int values[];
    values[threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    x[threadIdx.x] = values[(threadIdx.x + 1) % N];
}

int* ramp() {
    int host[N], *x;
    for (int i = 0; i < N; ++i) host[i] = i;
    OK(cudaMalloc(&x, BYTES));
    OK(cudaMemcpy(x, host, BYTES, UP));
    return x;
}

int element(const int* address) {
    int value = -1;
    OK(cudaMemcpy(&value, address, sizeof value, cudaMemcpyDefault));
    return value;
}

void copies() {
    int *x = ramp(), *y = ramp(), seven = 7;
    add<<<1, N>>>(x, 10);
    OK(cudaMemcpy(y, x + 8, 4 * sizeof(int), ACROSS));
    OK(cudaMemcpy(x + 9, &seven, sizeof seven, UP));  // behind the pending launch and copy, and before the next launch
    seven = 0;
    OK(cudaMemset(reinterpret_cast<char*>(x + 10) + 1, 0x101, 2));
    add<<<1, N>>>(x, 10);
    EXPECT(element(y + 1) == 19 && element(y + 4) == 4);
    EXPECT(element(x + 8) == 28 && element(x + 9) == 17 && element(x + 10) == 0x010100 + 30);

    int grid[3][5], back[3][4] = {}, *pitched;
    size_t pitch;
    for (int i = 0; i < 15; ++i) grid[i / 5][i % 5] = i;
    OK(cudaMallocPitch(&pitched, &pitch, 20, 3));
    OK(cudaMemcpy2D(pitched, pitch, grid, 20, 20, 3, UP));
    OK(cudaMemset2D(pitched + 1, pitch, 0, 4, 2));
    OK(cudaMemcpy2D(y, 8, pitched, pitch, 8, 3, ACROSS));
    OK(cudaMemcpy2D(back, 16, pitched, pitch, 12, 3, DOWN));
    EXPECT(back[1][0] == 5 && back[1][1] == 0 && back[2][1] == 11 && back[2][2] == 12 && back[2][3] == 0);
    EXPECT(element(y + 2) == 5 && element(y + 5) == 11);
    OK(cudaMemcpy(&seven, &grid[1][1], sizeof seven, cudaMemcpyHostToHost));
    EXPECT(seven == 6);
    for (int* each : {x, y, pitched}) OK(cudaFree(each));
}

void addresses() {
    int *x = ramp(), *y = ramp(), **table;
    OK(cudaMalloc(&table, sizeof x));
    OK(cudaMemcpy(table, &x, sizeof x, UP));
    OK(cudaMemcpyToSymbol(remembered, &x, sizeof x));
    add<<<1, N>>>(x, 1000);
    add_behind<<<1, N>>>(x + N, 1000);
    add_disguised<<<1, N>>>(~reinterpret_cast<uintptr_t>(x));
    add_remembered<<<1, N>>>();
    reverse_from<<<1, N>>>(table, y);
    OK(cudaFree(x));  // the pending launch still reads it, without naming it
    int* other = ramp();
    EXPECT(element(y) == 2257 && element(y + N - 1) == 2257 && element(other + 3) == 3);

    int counts[2], *address;
    size_t size;
    OK(cudaGetSymbolAddress(reinterpret_cast<void**>(&address), tables::counts));
    OK(cudaGetSymbolSize(&size, tables::counts));
    add<<<1, 4>>>(address, 10);
    OK(cudaMemcpyFromSymbol(counts, tables::counts, sizeof counts, 8));
    EXPECT(size == 16 && counts[0] == 13 && counts[1] == 14);
    GIVES(cudaMemcpyToSymbol(tables::counts, counts, 8, 12), cudaErrorInvalidValue);
    GIVES(cudaMemcpyToSymbol(counts, counts, 4), cudaErrorInvalidSymbol);
    for (const cudaMemcpyKind wrong : {cudaMemcpyHostToHost, DOWN})
        GIVES(cudaMemcpyToSymbol(tables::counts, y, 4, 0, wrong), cudaErrorInvalidMemcpyDirection);
    for (const cudaMemcpyKind wrong : {cudaMemcpyHostToHost, UP})
        GIVES(cudaMemcpyFromSymbolAsync(y, tables::counts, 4, 0, wrong), cudaErrorInvalidMemcpyDirection);
}

void shared_with_the_host() {
    int *managed, *pinned, *mapped, *x = ramp();
    OK(cudaMallocManaged(&managed, BYTES));
    OK(cudaHostAlloc(&pinned, BYTES, cudaHostAllocMapped));
    OK(cudaHostGetDevicePointer(&mapped, pinned, 0));
    for (int i = 0; i < N; ++i) managed[i] = pinned[i] = i;
    add<<<1, N>>>(managed, 1);
    add<<<1, N>>>(mapped, 2);
    OK(cudaDeviceSynchronize());
    EXPECT(managed[5] == 6 && pinned[5] == 7);
    managed[5] = 50;
    add<<<1, N>>>(managed, 1);
    add<<<1, N>>>(mapped, 2);
    OK(cudaMemcpy(x, pinned, BYTES, UP));  // it waits
    EXPECT(managed[5] == 51 && element(x + 5) == 9);

    std::vector<int> registered(N);
    OK(cudaHostRegister(registered.data(), BYTES, cudaHostRegisterDefault));
    OK(cudaMemcpyAsync(registered.data(), x, BYTES, DOWN));
    OK(cudaStreamSynchronize(0));
    EXPECT(registered[6] == 10);
    OK(cudaHostUnregister(registered.data()));

    cudaPointerAttributes attributes;
    OK(cudaPointerGetAttributes(&attributes, managed + 1));
    EXPECT(attributes.type == cudaMemoryTypeManaged && attributes.hostPointer == managed + 1);
    OK(cudaPointerGetAttributes(&attributes, x));
    EXPECT(attributes.type == cudaMemoryTypeDevice && attributes.devicePointer == x);
    OK(cudaFree(managed));
    OK(cudaFreeHost(pinned));
}

void registered_memory() {
    std::vector<int> host(N, 9);
    int *mapped, *x = ramp();
    cudaPointerAttributes attributes;
    GIVES(cudaHostRegister(host.data(), BYTES, 1 << 20), cudaErrorInvalidValue);
    OK(cudaHostRegister(host.data(), BYTES, cudaHostRegisterMapped));
    GIVES(cudaHostRegister(host.data(), BYTES, 0), cudaErrorHostMemoryAlreadyRegistered);
    OK(cudaPointerGetAttributes(&attributes, &host[2]));
    GIVES(cudaHostGetDevicePointer(&mapped, host.data(), 1), cudaErrorInvalidValue);
    OK(cudaHostGetDevicePointer(&mapped, host.data(), 0));
    EXPECT(attributes.type == cudaMemoryTypeHost && attributes.devicePointer == mapped + 2);
    OK(cudaPointerGetAttributes(&attributes, mapped + 3));
    EXPECT(attributes.hostPointer == &host[3]);

    OK(cudaMemset(mapped, 0, 8));
    OK(cudaMemset2D(&host[2], 8, 0, 4, 2));
    add<<<1, N>>>(mapped, 1);
    OK(cudaMemcpy(x, mapped + 1, 8, ACROSS));
    OK(cudaDeviceSynchronize());
    EXPECT(host[1] == 1 && host[2] == 1 && host[3] == 10 && host[4] == 1 && element(x) == 1);

    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    OK(cudaStreamCreate(&stream));
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    OK(cudaMemcpyAsync(host.data(), x, BYTES, DOWN, stream));
    add<<<1, N, 0, stream>>>(mapped, 100);
    OK(cudaStreamEndCapture(stream, &graph));
    OK(cudaGraphInstantiate(&executable, graph));
    OK(cudaGraphLaunch(executable, stream));
    OK(cudaStreamSynchronize(stream));
    EXPECT(host[7] == 107);
    OK(cudaHostUnregister(host.data()));
    GIVES(cudaHostUnregister(host.data()), cudaErrorHostMemoryNotRegistered);
}

void streams_and_events() {
    cudaStream_t first, second;
    cudaEvent_t start, stop, ready;
    int* x;
    float milliseconds = -1;
    OK(cudaStreamCreate(&first));
    OK(cudaStreamCreateWithFlags(&second, cudaStreamNonBlocking));
    OK(cudaEventCreate(&start));
    OK(cudaEventCreate(&stop));
    OK(cudaEventCreateWithFlags(&ready, cudaEventDisableTiming));
    OK(cudaEventRecord(start, first));
    OK(cudaEventSynchronize(start));
    std::this_thread::sleep_for(std::chrono::milliseconds(30));
    OK(cudaMallocAsync(&x, BYTES, first));
    OK(cudaMemsetAsync(x, 0, BYTES, first));
    OK(cudaEventRecord(ready, first));
    OK(cudaStreamWaitEvent(second, ready));
    std::thread([&] { add<<<1, N, 0, second>>>(x, 3); }).join();
    OK(cudaEventRecord(stop, second));
    OK(cudaEventSynchronize(stop));
    OK(cudaEventElapsedTime(&milliseconds, start, stop));
    EXPECT(milliseconds >= 29 && element(x + 1) == 3);
    GIVES(cudaEventElapsedTime(&milliseconds, start, ready), cudaErrorInvalidResourceHandle);
    OK(cudaFreeAsync(x, second));
    OK(cudaEventDestroy(start));
    OK(cudaStreamDestroy(first));
}

void callbacks() {
    int *x = ramp(), *pinned;
    cudaStream_t stream;
    OK(cudaMallocHost(&pinned, sizeof(int)));
    OK(cudaStreamCreate(&stream));
    add<<<1, N, 0, stream>>>(x, 5);
    OK(cudaMemcpyAsync(pinned, x + 1, sizeof(int), DOWN, stream));
    OK(cudaLaunchHostFunc(stream, [](void* data) { *static_cast<int*>(data) *= 10; }, pinned));
    const auto count = [](cudaStream_t, cudaError_t status, void* data) { *static_cast<int*>(data) += 1 + status; };
    OK(cudaStreamAddCallback(stream, count, pinned, 0));
    OK(cudaStreamSynchronize(stream));
    EXPECT(*pinned == 61);
    OK(cudaFreeHost(pinned));
}

void captured_graphs() {
    int* x = ramp();
    cudaStream_t stream;
    cudaGraph_t graphs[2];
    cudaGraphExec_t executable;
    cudaGraphExecUpdateResultInfo outcome;
    OK(cudaStreamCreate(&stream));
    for (int k = 0; k < 2; ++k) {
        OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        add<<<1, N, 0, stream>>>(x, 10);
        add<<<1, N, 0, stream>>>(x, k ? 1000 : 100);
        OK(cudaStreamEndCapture(stream, &graphs[k]));
    }
    EXPECT(element(x + 1) == 1);
    OK(cudaGraphInstantiate(&executable, graphs[0]));
    for (int k = 0; k < 2; ++k) OK(cudaGraphLaunch(executable, stream));
    OK(cudaGraphExecUpdate(executable, graphs[1], &outcome));
    OK(cudaGraphLaunch(executable, stream));
    OK(cudaStreamSynchronize(stream));
    EXPECT(element(x + 1) == 1231);
    OK(cudaGraphExecDestroy(executable));
    for (cudaGraph_t graph : graphs) OK(cudaGraphDestroy(graph));
}

void built_graphs() {
    int *x = ramp(), *y = ramp(), amount = 3;
    void* arguments[] = {&x, &amount};
    cudaGraph_t graph;
    cudaGraphNode_t fill, launch, copy;
    cudaGraphExec_t executable;
    const cudaMemsetParams filling = {x, 0, 40, sizeof(int), N, 1};
    const cudaKernelNodeParams launching = {reinterpret_cast<void*>(add), 1, N, 0, arguments, nullptr};
    OK(cudaGraphCreate(&graph, 0));
    OK(cudaGraphAddMemsetNode(&fill, graph, nullptr, 0, &filling));
    OK(cudaGraphAddKernelNode(&launch, graph, &fill, 1, &launching));
    OK(cudaGraphAddMemcpyNode1D(&copy, graph, &launch, 1, y + 1, x, 2 * sizeof(int), ACROSS));
    OK(cudaGraphInstantiate(&executable, graph));
    OK(cudaGraphLaunch(executable, 0));
    EXPECT(element(y) == 0 && element(y + 2) == 43 && element(y + 3) == 3);
    amount = 4;
    OK(cudaGraphExecKernelNodeSetParams(executable, launch, &launching));
    OK(cudaGraphLaunch(executable, 0));
    EXPECT(element(y + 2) == 44);
    OK(cudaGraphExecDestroy(executable));
    OK(cudaGraphDestroy(graph));
}

void queries() {
    int count = 0, device = -1, processors = 0, blocks = 0, threads = 0;
    size_t free = 0, total = 0;
    cudaDeviceProp properties;
    cudaFuncAttributes attributes;
    const cudaUUID_t zeros = {};
    OK(cudaGetDeviceCount(&count));
    OK(cudaGetDevice(&device));
    OK(cudaGetDeviceProperties(&properties, device));
    OK(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
    OK(cudaMemGetInfo(&free, &total));
    memset(&attributes, 0x55, sizeof attributes);
    GIVES(cudaFuncSetAttribute(add, cudaFuncAttributePreferredSharedMemoryCarveout, 101), cudaErrorInvalidValue);
    OK(cudaFuncSetAttribute(add, cudaFuncAttributePreferredSharedMemoryCarveout, 50));
    OK(cudaFuncGetAttributes(&attributes, add));
    EXPECT(attributes.preferredShmemCarveout == 50 && attributes.requiredClusterWidth == 0);
    EXPECT(memcmp(&properties.uuid, &zeros, sizeof zeros));
    OK(cudaOccupancyMaxPotentialBlockSize(&blocks, &threads, add));
    EXPECT(count > 0 && device == 0 && strlen(properties.name) > 0 && properties.major >= 7);
    EXPECT(properties.warpSize == 32 && properties.maxThreadsDim[2] == 64 && properties.sharedMemPerBlock == 49152);
    EXPECT(processors > 0 && processors == properties.multiProcessorCount && blocks >= processors && threads >= 512);
    EXPECT(0 < free && free <= total && total == properties.totalGlobalMem && attributes.maxThreadsPerBlock == 1024);
    EXPECT(sizeof properties == 1008);
    GIVES(cudaSetDevice(99), cudaErrorInvalidDevice);
}

void errors() {
    int *x = ramp(), *huge, on_the_host = 0;
    add<<<1, 2048>>>(x, 1);
    const cudaError_t too_many_threads = cudaPeekAtLastError();
    printf("%s: %s\n", cudaGetErrorName(too_many_threads), cudaGetErrorString(too_many_threads));
    std::thread([] { EXPECT(cudaPeekAtLastError() == cudaSuccess); }).join();
    EXPECT(cudaGetLastError() == too_many_threads && cudaGetLastError() == cudaSuccess);
    add<<<0, N>>>(x, 1);
    GIVES(cudaGetLastError(), too_many_threads);
    rotate<<<1, N, 60000>>>(x);
    GIVES(cudaGetLastError(), cudaErrorInvalidValue);
    OK(cudaFuncSetAttribute(rotate, cudaFuncAttributeMaxDynamicSharedMemorySize, 60000));
    void* arguments[] = {&x};
    OK(cudaLaunchKernel(rotate, 1, N, arguments, 60000));
    cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeIgnore}, {cudaLaunchAttributePriority}};
    const cudaLaunchConfig_t configuration = {1, N, 0, nullptr, attributes, 2};
    OK(cudaLaunchKernelEx(&configuration, add, x, 20));
    EXPECT(element(x) == 21);
    GIVES(cudaMalloc(&huge, size_t(1) << 50), cudaErrorMemoryAllocation);
    GIVES(cudaFree(&on_the_host), cudaErrorInvalidValue);
    GIVES(cudaMemset(x, 0, size_t(1) << 40), cudaErrorInvalidValue);
    OK(cudaFree(nullptr));
    cudaEvent_t event;
    GIVES(cudaEventCreateWithFlags(&event, cudaEventInterprocess), cudaErrorInvalidValue);
    GIVES(cudaMallocManaged(&huge, 4, 8), cudaErrorInvalidValue);
    GIVES(cudaHostAlloc(&huge, 4, 1 << 20), cudaErrorInvalidValue);
}

void reset() {
    std::vector<int> host(N);
    int *pooled, *plain = ramp(), count;
    OK(cudaMallocAsync(&pooled, BYTES, 0));
    OK(cudaMemcpy(pooled, plain, BYTES, ACROSS));
    OK(cudaHostRegister(host.data(), BYTES, 0));
    OK(cudaDeviceSynchronize());
    OK(cudaDeviceReset());
    GIVES(cudaFree(plain), cudaErrorInvalidValue);
    add<<<1, N>>>(pooled, 5);
    EXPECT(element(pooled + 2) == 7);
    OK(cudaFree(pooled));
    OK(cudaHostRegister(host.data(), BYTES, 0));
    OK(cudaHostUnregister(host.data()));
    OK(cudaMemcpyFromSymbol(&count, tables::counts, sizeof count));
    EXPECT(count == 1);
}

int main() {
    copies();
    addresses();
    shared_with_the_host();
    registered_memory();
    streams_and_events();
    callbacks();
    captured_graphs();
    built_graphs();
    queries();
    errors();
    reset();
    say<<<1, 1>>>(1);
    puts("host 1");
    OK(cudaDeviceSynchronize());
    puts("host 2");
}
