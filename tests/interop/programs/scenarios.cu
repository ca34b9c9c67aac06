// `scenarios NAME` runs one round of a scenario and prints its checksum. `scenarios NAME repeat` goes on until stdin is
// closed, and fails if a round has another checksum than the first.
#include <dlfcn.h>
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <thread>
#include <vector>

#define CHECK(call) \
    if (int status = (call)) fprintf(stderr, "line %d: error %d\n", __LINE__, status), exit(1)
#define X (int)(blockIdx.x * blockDim.x + threadIdx.x)
#define ALL(stream) N / 128, 128, 0, stream

const int N = 512, STEPS = 6;
typedef unsigned long long Sum;

__constant__ int increment;
__device__ int calls;

__global__ void start(int* x) { x[X] = X; }
__global__ void scale(int* x) { x[X] = x[X] * 3 % 1009; }
__global__ void bump(int* x, int by) { x[X] += by; }
__global__ void add(int* x, const int* y) { x[X] += y[X]; }
__global__ void add_if_given(int* x, const int* y) { x[X] += y ? y[X] : 7; }
__global__ void shifted(int* x, int shift) { x[X + shift] += 5; }
__global__ void from_the_end(int* y, const int* end) { y[X] += end[-1 - X]; }
__global__ void gather_from_the_end(int* y, const int* end) { y[X] = end[-1 - y[X] % N]; }
__global__ void scatter_from_one(int* x, const int* y) { x[1 + y[X] % N] = 5 * X + 3; }
__global__ void scatter_to_the_end(int* end, const int* y) { end[-1 - y[X] % N] = X; }
__global__ void gather_from(int* y, const int* x, int first) { y[X] = x[first + N - 1 - y[X] % N]; }
__global__ void add_slowly(int* y, const int* x) {
    for (int k = 0; k < 20; k++) __nanosleep(100000), __threadfence();
    y[X] += ((const volatile int*)x)[X];
}
__global__ void add_part(int* y, const int* x, int first) { y[X] += x[first + X]; }
__global__ void serve(volatile int* stop) { while (!*stop) {} }
__global__ void look_up(int* x, const int* table, int t) { x[X] = (x[X] + table[t]) % 1009; }
__global__ void bump_by_constant(int* x) { x[X] += increment; }
__global__ void count() { calls++; }
__global__ void raise_flag(int* flag) { *flag = 1; }
__global__ void say(const int* x) { printf("the device has %d\n", x[7]); }
__global__ void blend(float* x, float a, float b) { x[X] = a * x[X] + b * X; }
__global__ void smooth(const int* x, int* y) { y[X] = X && X < N - 1 ? (x[X - 1] + x[X] + 2 * x[X + 1]) % 1009 : 1; }

int* fresh(cudaStream_t stream = 0, int count = N) {
    int* x;
    CHECK(cudaMalloc(&x, count * sizeof *x));
    start<<<count / 128, 128, 0, stream>>>(x);
    return x;
}

void work(int* x, cudaStream_t stream = 0) {
    for (int t = 0; t < STEPS; t++) scale<<<ALL(stream)>>>(x), bump<<<ALL(stream)>>>(x, t);
}

Sum sum_of(const int* x) {
    Sum sum = 0;
    for (int k = 0; k < N; k++) sum = sum * 31 + x[k];
    return sum;
}

Sum take(int* x, cudaStream_t stream = 0) {
    std::vector<int> host(N);
    CHECK(cudaMemcpyAsync(host.data(), x, N * sizeof *x, cudaMemcpyDeviceToHost, stream));
    CHECK(cudaStreamSynchronize(stream));
    CHECK(cudaFree(x));
    return sum_of(host.data());
}

struct Stream {
    cudaStream_t handle;
    explicit Stream(unsigned flags = cudaStreamNonBlocking) { CHECK(cudaStreamCreateWithFlags(&handle, flags)); }
    ~Stream() { CHECK(cudaStreamDestroy(handle)); }
    operator cudaStream_t() const { return handle; }
};

cudaGraph_t captured(int* x, int* y, cudaStream_t stream, int by) {
    cudaGraph_t graph;
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    work(x, stream);
    CHECK(cudaMemcpyAsync(y, x, N * sizeof *x, cudaMemcpyDeviceToDevice, stream));
    bump<<<ALL(stream)>>>(y, by);
    add<<<ALL(stream)>>>(x, y);
    CHECK(cudaStreamEndCapture(stream, &graph));
    return graph;
}

Sum run_graph(bool is_updated) {
    static Stream& stream = *new Stream;
    static int *x = fresh(stream), *y = fresh(stream);
    static cudaGraphExec_t steps;
    if (!steps) CHECK(cudaGraphInstantiate(&steps, captured(x, y, stream, 1)));
    start<<<ALL(stream)>>>(x);
    for (int t = 0; t < 3; t++) CHECK(cudaGraphLaunch(steps, stream));
    cudaGraphExecUpdateResultInfo outcome;
    if (is_updated) CHECK(cudaGraphExecUpdate(steps, captured(x, y, stream, 2), &outcome));
    CHECK(cudaGraphLaunch(steps, stream));
    int* result = fresh(stream);
    add<<<ALL(stream)>>>(result, x);
    return take(result, stream);
}

Sum run_graph_updated_first() {
    Stream stream;
    int *x = fresh(stream), *y = fresh(stream);
    cudaGraphExec_t steps;
    cudaGraphExecUpdateResultInfo outcome;
    CHECK(cudaGraphInstantiate(&steps, captured(x, y, stream, 1)));
    for (int t = 0; t < 3; t++) {
        CHECK(cudaGraphExecUpdate(steps, captured(x, y, stream, t), &outcome));
        CHECK(cudaGraphLaunch(steps, stream));
    }
    return take(y, stream) + take(x, stream);
}

// CUDA cannot clone it. What is done to the graph later must not reach its instance, and what is done to that must.
Sum run_allocating_graph(bool is_updated) {
    static Stream& stream = *new Stream;
    static int *x = fresh(stream), by = 500;
    static cudaGraphExec_t steps;
    static cudaGraphNode_t last;
    void* arguments[] = {&x, &by};
    const cudaKernelNodeParams other = {(void*)bump, N / 128, 128, 0, arguments};
    if (!steps) {
        cudaGraph_t graph;
        int* own;
        CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        work(x, stream);
        CHECK(cudaMallocAsync(&own, N * sizeof *x, stream));
        start<<<ALL(stream)>>>(own);
        add<<<ALL(stream)>>>(x, own);
        CHECK(cudaFreeAsync(own, stream));
        work(x, stream);
        CHECK(cudaStreamEndCapture(stream, &graph));
        cudaGraphNode_t nodes[4 * STEPS + 4];
        size_t count = 4 * STEPS + 4;
        CHECK(cudaGraphGetNodes(graph, nodes, &count));
        CHECK(cudaGraphInstantiate(&steps, graph));
        CHECK(cudaGraphKernelNodeSetParams(nodes[1], &other));
        last = nodes[count - 1];
        if (!is_updated) CHECK(cudaGraphDestroy(graph));
    }
    start<<<ALL(stream)>>>(x);
    for (int t = 0; t < 3; t++) CHECK(cudaGraphLaunch(steps, stream));
    if (is_updated) CHECK(cudaGraphExecKernelNodeSetParams(steps, last, &other));
    CHECK(cudaGraphLaunch(steps, stream));
    int* result = fresh(stream);
    add<<<ALL(stream)>>>(result, x);
    return take(result, stream);
}

Sum time_loop() {
    int *x = fresh(), *y = fresh();
    for (int t = 0; t < 200; t++) smooth<<<ALL(0)>>>(x, y), std::swap(x, y);
    return take(x) + 3 * take(y);
}

std::map<std::string, Sum (*)()> SCENARIOS = {
    {"chain", [] {
         int* x = fresh();
         work(x);
         return take(x);
     }},
    {"floats", [] {
         int* x = fresh();
         CHECK(cudaMemset(x, 0x3F, N * sizeof *x));
         for (int t = 0; t < STEPS; t++) blend<<<ALL(0)>>>((float*)x, 0.7f, 0.013f * t);
         return take(x);
     }},
    {"time loop", time_loop},
    {"transfers", [] {
         int *x = fresh(), *y = fresh(), one = 99;
         work(x);
         CHECK(cudaMemset(y, 1, N * sizeof *y));
         add<<<ALL(0)>>>(x, y);
         CHECK(cudaMemcpy(y, x, N * sizeof *x, cudaMemcpyDeviceToDevice));
         CHECK(cudaMemset2D(x, 64, 2, 6, 5));
         CHECK(cudaMemcpy2D(x + 3, 128, y + 1, 64, 12, 4, cudaMemcpyDeviceToDevice));
         CHECK(cudaMemcpy(y + 5, &one, sizeof one, cudaMemcpyHostToDevice));
         add<<<ALL(0)>>>(x, y);
         return take(x) + 3 * take(y);
     }},
    {"variables", [] {
         int *x = fresh(), total = 0;
         CHECK(cudaMemcpyToSymbol(calls, &total, sizeof total));
         for (int by : {3, 4, 5}) {
             CHECK(cudaMemcpyToSymbol(increment, &by, sizeof by));
             for (int t = 0; t < STEPS; t++) scale<<<ALL(0)>>>(x), bump_by_constant<<<ALL(0)>>>(x), count<<<1, 1>>>();
         }
         CHECK(cudaMemcpyFromSymbol(&total, calls, sizeof total));
         return take(x) + total;
     }},
    {"aliases", [] {  // the same launches, on arrays that are apart, the same, missing, and pointed at from next door
         int *x = fresh(), *y = fresh(), *both = fresh(0, 2 * N);
         for (int* other : {y, y, y, x, (int*)nullptr, y}) {
             for (int t = 0; t < 3; t++) scale<<<ALL(0)>>>(x), add_if_given<<<ALL(0)>>>(x, other);
             CHECK(cudaDeviceSynchronize());
         }
         for (int* base : {y, y, y, y, both + N}) {
             scale<<<ALL(0)>>>(x), shifted<<<ALL(0)>>>(base, 0), add<<<ALL(0)>>>(x, y);
             CHECK(cudaDeviceSynchronize());
         }
         if (labs(y - x) < 1 << 30) shifted<<<ALL(0)>>>(x, y - x);
         else shifted<<<ALL(0)>>>(y, 0);
         scale<<<ALL(0)>>>(y);
         return take(x) + 3 * take(y) + 5 * take(both);
     }},
    {"neighbours", [] {  // on a GPU, the end of one allocation is the start of the next
         int *arrays[] = {fresh(), fresh(), fresh(), fresh()}, *x = arrays[0], *y = arrays[3];
         std::vector<int> host(N, 7);
         CHECK(cudaDeviceSynchronize());
         scale<<<ALL(0)>>>(x), gather_from_the_end<<<ALL(0)>>>(y, x + N), bump<<<ALL(0)>>>(x, 1);
         CHECK(cudaDeviceSynchronize());
         from_the_end<<<ALL(0)>>>(y, x + N);
         CHECK(cudaMemcpy(x, host.data(), N * sizeof *x, cudaMemcpyHostToDevice));
         Sum sum = 0;
         for (int* each : arrays) sum = 3 * sum + take(each);
         return sum;
     }},
    {"two borders", [] {  // x is named only by its end, and by the place before its start
         int *arrays[] = {fresh(), fresh(), fresh(), fresh(), fresh()}, *x = arrays[1], *y = arrays[4];
         CHECK(cudaDeviceSynchronize());
         scatter_from_one<<<ALL(0)>>>(x - 1, y), gather_from_the_end<<<ALL(0)>>>(y, x + N);
         Sum sum = 0;
         for (int* each : arrays) sum = 3 * sum + take(each);
         return sum;
     }},
    {"behind pinned memory", [] {  // only the emulator can be made to put x there
         const int LARGE = 1 << 16;
         int* pinned;
         CHECK(cudaMallocHost(&pinned, LARGE * sizeof *pinned));
         int *x = fresh(0, LARGE), *y = fresh();
         CHECK(x != pinned + LARGE);
         CHECK(cudaDeviceSynchronize());
         scale<<<ALL(0)>>>(x), bump<<<ALL(0)>>>(x, 1);
         CHECK(cudaDeviceSynchronize());
         scatter_to_the_end<<<ALL(0)>>>(pinned + LARGE, y), bump<<<ALL(0)>>>(y, 1);
         return take(x) + 3 * take(y) + 5 * sum_of(pinned + LARGE - N);
     }},
    {"global indices", [] {  // a part of a vector, indexed by the whole one's numbers
         int *arrays[] = {fresh(), fresh(), fresh(), fresh()}, *x = arrays[1], *y = arrays[3], first = x - arrays[0] - N / 2;
         CHECK(cudaDeviceSynchronize());
         scale<<<ALL(0)>>>(x), gather_from<<<ALL(0)>>>(y, x - first, first), bump<<<ALL(0)>>>(x, 1);
         Sum sum = 0;
         for (int* each : arrays) sum = 3 * sum + take(each);
         return sum;
     }},
    {"full memory after a graph", [] {  // a twin's scratch must not take the program's room either
         Stream stream;
         size_t before, after, total;
         void* all;
         cudaGraph_t graph;
         cudaGraphExec_t steps;
         int *x = fresh(stream), *y = fresh(stream);
         CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
         for (int t = 0; t < 200; t++) smooth<<<ALL(stream)>>>(x, y), std::swap(x, y);
         CHECK(cudaStreamEndCapture(stream, &graph));
         CHECK(cudaGraphInstantiate(&steps, graph, 0));
         CHECK(cudaMemGetInfo(&before, &total));
         for (int k = 0; k < 2; k++) CHECK(cudaGraphLaunch(steps, stream));
         CHECK(cudaStreamSynchronize(stream));
         CHECK(cudaMemGetInfo(&after, &total));
         CHECK(cudaMalloc(&all, before));
         CHECK(cudaFree(all));
         CHECK(cudaGraphExecDestroy(steps));
         return take(x, stream) + (before != after);
     }},
    {"upload after a skipped wait", [] {  // the upload must not overtake what the wait was for
         Stream stream;
         std::vector<int> host(N, 7);
         int *x = fresh(stream), *y = fresh(stream), *z = fresh(stream);
         CHECK(cudaStreamSynchronize(stream));
         add_slowly<<<ALL(stream)>>>(y, x);  // opaque, so it is not held
         CHECK(cudaStreamSynchronize(stream));
         scale<<<ALL(stream)>>>(z);
         CHECK(cudaMemcpy(x, host.data(), N * sizeof *x, cudaMemcpyHostToDevice));
         CHECK(cudaDeviceSynchronize());
         Sum sum = 0;
         for (int* each : {x, y, z}) sum = 3 * sum + take(each, stream);
         return sum;
     }},
    {"upload under global indices", [] {  // `first` reaches back into arrays[0]
         int *arrays[] = {fresh(), fresh(), fresh()}, *x = arrays[1], *y = arrays[2], first = x - arrays[0] - N / 2;
         std::vector<int> host(N, 7);
         CHECK(cudaDeviceSynchronize());
         add_part<<<ALL(0)>>>(y, x - first, first);
         CHECK(cudaMemcpy(x, host.data(), N * sizeof *x, cudaMemcpyHostToDevice));
         Sum sum = 0;
         for (int* each : arrays) sum = 3 * sum + take(each);
         return sum;
     }},
    {"blocking stream", [] {  // it follows work on the legacy stream
         static int* y = fresh();
         static Stream& stream = *new Stream(cudaStreamDefault);
         int* x = fresh(stream);
         work(x, stream);
         add<<<ALL(stream)>>>(x, y);
         return take(x, stream);
     }},
    {"resident kernel", [] {  // every kernel is loaded before it starts, as NVIDIA advises
         Stream server, worker;
         int *stop, *x = fresh(worker);
         CHECK(cudaMallocHost(&stop, sizeof *stop));
         bump<<<ALL(worker)>>>(x, 1);
         CHECK(cudaDeviceSynchronize());
         *stop = 0;
         serve<<<1, 1, 0, server>>>(stop);
         for (int t = 0; t < 12; t++) bump<<<ALL(worker)>>>(x, t);
         CHECK(cudaStreamSynchronize(worker));
         *(volatile int*)stop = 1;
         return take(x, worker);
     }},
#ifdef ON_A_GPU
    {"host pool", [] {
         cudaMemPoolProps properties = {cudaMemAllocationTypePinned, {}, {cudaMemLocationTypeHostNuma, 0}};
         cudaMemAccessDesc access = {{cudaMemLocationTypeDevice, 0}, cudaMemAccessFlagsProtReadWrite};
         cudaMemPool_t pool;
         int *host, *x = fresh();
         CHECK(cudaMemPoolCreate(&pool, &properties));
         CHECK(cudaMemPoolSetAccess(pool, &access, 1));
         CHECK(cudaMallocFromPoolAsync(&host, N * sizeof *x, pool, 0));
         work(x);
         CHECK(cudaMemcpy(host, x, N * sizeof *x, cudaMemcpyDefault));
         return sum_of(host);
     }},
#endif
    {"abandoned capture", [] {
         CHECK(cudaStreamBeginCapture(Stream(), cudaStreamCaptureModeRelaxed));
         int* x = fresh();
         work(x);
         return take(x);
     }},
    {"look-ups", [] {  // a table that may touch the array before it, forwards and then backwards from its end
         int *x = fresh(), *table = fresh();
         CHECK(cudaDeviceSynchronize());
         for (int t = 0; t < 200; t++) look_up<<<ALL(0)>>>(x, table, t);
         CHECK(cudaDeviceSynchronize());
         for (int t = 0; t < 100; t++) look_up<<<ALL(0)>>>(x, table + N, -1 - t);
         return take(x) + take(table);
     }},
    {"streams", [] {
         Stream first, second, blocking(cudaStreamDefault);
         cudaEvent_t event;
         CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
         int *x = fresh(first), *y = fresh(second);
         for (int t = 0; t < STEPS; t++) scale<<<ALL(first)>>>(x), bump<<<ALL(second)>>>(y, t);
         CHECK(cudaEventRecord(event, first));
         CHECK(cudaStreamWaitEvent(second, event));
         add<<<ALL(second)>>>(y, x);
         work(y, second);
         CHECK(cudaStreamSynchronize(second));  // only this orders the next stream
         work(y, blocking);
         work(y, 0);
         work(y, blocking);
         CHECK(cudaEventDestroy(event));
         return take(y) + 3 * take(x);
     }},
    {"threads", [] {  // another thread waits for what these have left on their own streams
         std::atomic<int> done(0);
         int* arrays[2];
         std::vector<std::thread> threads;
         for (int*& x : arrays)
             threads.emplace_back([&] {
                 x = fresh(cudaStreamPerThread);
                 work(x, cudaStreamPerThread);
                 for (done++; done < 3;) usleep(100);
             });
         while (done < 2) usleep(100);
         CHECK(cudaDeviceSynchronize());
         Sum sum = take(arrays[0]) + take(arrays[1]);
         done++;
         for (auto& each : threads) each.join();
         int* x = fresh(cudaStreamPerThread);
         work(x, cudaStreamPerThread);
         return sum + take(x, cudaStreamPerThread);
     }},
    {"devices", [] {
         int count, *arrays[2];
         CHECK(cudaGetDeviceCount(&count));
         for (int k : {0, 1}) {
             CHECK(cudaSetDevice(k % count));
             arrays[k] = fresh();
         }
         for (int t = 0; t < 2 * STEPS; t++) {
             CHECK(cudaSetDevice(t % 2 % count));
             scale<<<ALL(0)>>>(arrays[t % 2]), bump<<<ALL(0)>>>(arrays[t % 2], t);
         }
         CHECK(cudaMemcpyPeer(arrays[1], 1 % count, arrays[0], 0, N * sizeof(int) / 2));
         Sum sum = take(arrays[1]);
         CHECK(cudaSetDevice(0));
         return sum + 3 * take(arrays[0]);
     }},
    {"polling", [] {  // the flag says that the work is done, and nothing else orders the copy
         static Stream& other = *new Stream;
         static int* flag;
         if (!flag) CHECK(cudaMallocHost(&flag, sizeof *flag));
         int* x = fresh();
         *flag = 0;
         work(x);
         raise_flag<<<1, 1>>>(flag);
         while (!*(volatile int*)flag) {}
         return take(x, other);
     }},
    {"invalid launch", [] {
         int* x = fresh();
         work(x);
         scale<<<1, 2048>>>(x);
         Sum errors = cudaGetLastError() != cudaSuccess;
         scale<<<N / 128, 128, 1 << 20>>>(x);
         errors += cudaGetLastError() != cudaSuccess;
         work(x);
         if (errors != 2) exit(2);
         return take(x);
     }},
    {"waits", [] {
         int* x = fresh();
         for (int t = 0; t < 2 * STEPS; t++) {
             scale<<<ALL(0)>>>(x);
             CHECK(cudaDeviceSynchronize());
             bump<<<ALL(0)>>>(x, 1);
             CHECK(cudaStreamSynchronize(0));
         }
         return take(x, Stream());
     }},
    {"printing", [] {
         int* x = fresh();
         CHECK(cudaDeviceSynchronize());
         work(x);
         say<<<1, 1>>>(x);
         CHECK(cudaDeviceSynchronize());
         puts("the host speaks next");
         return take(x);
     }},
    {"fork", [] {
         int *x = fresh(), status;
         work(x);
         fflush(stdout);
         if (!fork()) _exit(5);
         if (wait(&status) < 0 || WEXITSTATUS(status) != 5 || wait(&status) >= 0) exit(2);
         work(x);
         return take(x);
     }},
    {"reset", [] {
         work(fresh());
         CHECK(cudaDeviceReset());
         int* x = fresh();
         work(x);
         return take(x);
     }},
    {"full memory", [] {  // a loop's scratch must not take the room of the program's own arrays
         size_t before, after, total;
         void* all;
         CHECK(cudaMemGetInfo(&before, &total));
         Sum sum = time_loop();
         CHECK(cudaMemGetInfo(&after, &total));
         CHECK(cudaMalloc(&all, before));
         CHECK(cudaFree(all));
         return sum + (before != after);
     }},
    {"another name", [] {  // some libraries open the driver so
         int *x = fresh(), host[N];
         work(x);
         auto copy = (int (*)(void*, void*, size_t))dlsym(dlopen("/nowhere/libcuda.so", RTLD_NOW), "cuMemcpyDtoH_v2");
         CHECK(copy(host, x, sizeof host));
         return sum_of(host) + take(x);
     }},
    {"exit in a handler", []() -> Sum {
         signal(SIGALRM, [](int) { puts("ended"), exit(0); });
         int* x = fresh();
         ualarm(50000, 0);  // while the first plan is waited for
         for (;;) work(x), cudaDeviceSynchronize();
     }},
    {"graph", [] { return run_graph(false); }},
    {"updated graph", [] { return run_graph(true); }},
    {"graph updated first", run_graph_updated_first},
    {"allocating graph", [] { return run_allocating_graph(false); }},
    {"updated allocating graph", [] { return run_allocating_graph(true); }},
};

int main(int count, char** words) {
    Sum (*round)() = SCENARIOS.at(words[1]), first = round();
    printf("%llx\n", first);
    fflush(stdout);
    pollfd input = {0, POLLIN};
    for (int left = count > 2 ? 12 : 0; left; left -= poll(&input, 1, 30))
        if (round() != first) return fputs("a round differs\n", stderr), 3;
    CHECK(cudaGetLastError());
}
