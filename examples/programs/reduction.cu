// The squared distance between two vectors: two element-wise kernels, and a reduction in shared memory.
//     kfuse run reduction.cu --report -- 100000

#include <cstdio>
#include <cstdlib>
#include <vector>

constexpr int THREADS = 256;

__global__ void subtract(const int* a, const int* b, int* out, int n) {
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) out[i] = a[i] - b[i];
}

__global__ void square(int* x, int n) {
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) x[i] *= x[i];
}

__global__ void sum(const int* x, unsigned long long* total, int n) {
    __shared__ unsigned long long partial[THREADS];
    int i = blockIdx.x * THREADS + threadIdx.x;
    partial[threadIdx.x] = i < n ? x[i] : 0;
    for (int half = THREADS / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) partial[threadIdx.x] += partial[threadIdx.x + half];
    }
    if (threadIdx.x == 0) atomicAdd(total, partial[0]);
}

int main(int argc, char** argv) {
    const int n = argc > 1 ? atoi(argv[1]) : 100000;
    std::vector<int> host_a(n), host_b(n);
    for (int i = 0; i < n; ++i) host_a[i] = i % 1009, host_b[i] = i % 97;

    int *a, *b, *difference;
    unsigned long long *total, result = 0;
    cudaMalloc(&a, n * sizeof(int));
    cudaMalloc(&b, n * sizeof(int));
    cudaMalloc(&difference, n * sizeof(int));
    cudaMalloc(&total, sizeof result);
    cudaMemcpy(a, host_a.data(), n * sizeof(int), cudaMemcpyHostToDevice);
    cudaMemcpy(b, host_b.data(), n * sizeof(int), cudaMemcpyHostToDevice);
    cudaMemset(total, 0, sizeof result);

    subtract<<<32, 128>>>(a, b, difference, n);
    square<<<16, 256>>>(difference, n);
    sum<<<(n + THREADS - 1) / THREADS, THREADS>>>(difference, total, n);
    cudaFree(difference);  // before anything needs a result, so it is never stored

    const cudaError_t status = cudaMemcpy(&result, total, sizeof result, cudaMemcpyDeviceToHost);
    printf("squared distance of %d elements: %llu\n%s\n", n, result, cudaGetErrorString(status));
    return status;
}
