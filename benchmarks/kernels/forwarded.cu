// Prints the moment at which its first launch has returned. Under kfuse, an argument makes it time three calls instead.
// A launch's time differs between processes by more than the forwarder adds, so it takes turns with the driver itself.
#include <cuda.h>
#include <dlfcn.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>

__global__ void tick(volatile int* x) { *x = 1; }  // opaque, so it is never held

template <class Call> double nanoseconds(int count, Call call) {
    cudaDeviceSynchronize();
    auto start = std::chrono::steady_clock::now();
    for (int k = 0; k < count; k++) call();
    return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count() / count;
}

// Prints a line for each turn: the driver's time, and then the forwarder's.
template <class Function, class... Arguments>
void take_turns(const char* name, Function* forwarded, int count, Arguments... arguments) {
    void* driver = dlmopen(LM_ID_BASE, getenv("KFUSE_DRIVER"), RTLD_NOW);  // `dlopen` would give the forwarder
    Function* ways[] = {(Function*)dlsym(driver, name), forwarded};
    for (int turn = 0; turn < 1000; turn++) {
        double times[2];
        for (int way : {turn % 2, 1 - turn % 2}) times[way] = nanoseconds(count, [&] { ways[way](arguments...); });
        printf("%s %f %f\n", name, times[0], times[1]);
    }
}

int main(int argc, char**) {
    int* x;
    cudaMalloc(&x, 4);
    tick<<<1, 1>>>(x);
    if (argc == 1) {
        printf("%f\n", std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count());
        return cudaDeviceSynchronize();
    }
    CUdevice device;
    CUfunc_cache cache;
    CUfunction kernel;
    void* parameters[] = {&x};
    cudaGetFuncBySymbol(&kernel, (const void*)tick);
    take_turns("cuCtxGetDevice", cuCtxGetDevice, 10000, &device);
    take_turns("cuCtxGetCacheConfig", cuCtxGetCacheConfig, 10000, &cache);
    take_turns("cuLaunchKernel", cuLaunchKernel, 200, kernel, 1, 1, 1, 1, 1, 1, 0, nullptr, parameters, nullptr);
    return cudaDeviceSynchronize();
}
