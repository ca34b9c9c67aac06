// Prints the moment at which its first launch has returned. With an argument it prints instead, for each line of its
// input, the nanoseconds of three calls that are passed through.
#include <cuda.h>

#include <algorithm>
#include <chrono>
#include <cstdio>

__global__ void tick(volatile int* x) { *x = 1; }  // opaque, so it is never held

template <class Call> double nanoseconds(int count, Call call) {
    double best = 1e9;
    for (int round = 0; round < 10; round++) {
        cudaDeviceSynchronize();
        auto start = std::chrono::steady_clock::now();
        for (int k = 0; k < count; k++) call();
        best = std::min(best, std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count());
    }
    return best / count;
}

int main(int argc, char**) {
    int* x;
    cudaMalloc(&x, 4);
    tick<<<1, 1>>>(x);
    if (argc == 1) printf("%f\n", std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count());
    CUdevice device;
    CUfunc_cache cache;
    while (argc > 1 && getchar() == '\n') {
        printf("%f ", nanoseconds(10000, [&] { cuCtxGetDevice(&device); }));
        printf("%f ", nanoseconds(10000, [&] { cuCtxGetCacheConfig(&cache); }));
        printf("%f\n", nanoseconds(200, [&] { tick<<<1, 1>>>(x); }));
        fflush(stdout);
    }
    return cudaDeviceSynchronize();
}
