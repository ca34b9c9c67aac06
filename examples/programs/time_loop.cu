// Diffusion on a ring in fixed point, with a source. The weights are a constant table that changes halfway.
//     kfuse run time_loop.cu --report -- 40

#include <cstdio>
#include <cstdlib>
#include <utility>

__constant__ int weights[3];

__global__ void diffuse(const int* u, int* next, int n) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    const int left = u[i > 0 ? i - 1 : n - 1], right = u[i < n - 1 ? i + 1 : 0];
    next[i] = (weights[0] * left + weights[1] * u[i] + weights[2] * right) >> 4;
}

__global__ void heat(int* u, int amount, int n) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) u[i] += amount * (i % 64 == 0);
}

int main(int argc, char** argv) {
    const int n = 4096, steps = argc > 1 ? atoi(argv[1]) : 40;
    const int even[3] = {4, 8, 4}, drifting[3] = {9, 6, 1};
    int *u, *next, *host;
    cudaMalloc(&u, n * sizeof(int));
    cudaMalloc(&next, n * sizeof(int));
    cudaMallocHost(&host, n * sizeof(int));
    for (int i = 0; i < n; ++i) host[i] = i * i % 1000;

    cudaStream_t stream;
    cudaStreamCreate(&stream);
    cudaMemcpyAsync(u, host, n * sizeof(int), cudaMemcpyHostToDevice, stream);
    cudaMemcpyToSymbol(weights, even, sizeof even);
    for (int step = 0; step < steps; ++step) {
        if (step == steps / 2) cudaMemcpyToSymbol(weights, drifting, sizeof drifting);
        diffuse<<<n / 256, 256, 0, stream>>>(u, next, n);
        heat<<<n / 128, 128, 0, stream>>>(next, 100 + step, n);
        std::swap(u, next);
    }
    cudaMemcpyAsync(host, u, n * sizeof(int), cudaMemcpyDeviceToHost, stream);
    const cudaError_t status = cudaStreamSynchronize(stream);

    long long checksum = 0;
    for (int i = 0; i < n; ++i) checksum += (i + 1LL) * host[i];
    printf("checksum after %d steps: %lld\n%s\n", steps, checksum, cudaGetErrorString(status));
    return status;
}
