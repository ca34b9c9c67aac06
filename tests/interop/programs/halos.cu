// Two ranks run a stencil on their halves of a ring, and exchange its edges through pinned memory every few steps.
#include <mpi.h>

#include <cstdio>
#include <utility>
#include <vector>

#define X (int)(blockIdx.x * blockDim.x + threadIdx.x)
const int N = 1 << 20, HALO = 8;

__global__ void start(float* u, int rank) { u[X] = (X * 7 + rank) % 1009; }
__global__ void diffuse(const float* u, float* v) { if (X > 0 && X < N - 1) v[X] = 0.3f * (u[X - 1] + u[X + 1]) + 0.39f * u[X]; }
__global__ void heat(float* v, float rate) { v[X] += rate * v[X]; }
__global__ void pack(const float* u, float* edges) { edges[X] = u[X < HALO ? HALO + X : N - 3 * HALO + X]; }
__global__ void unpack(float* u, const float* edges) { u[X < HALO ? N - HALO + X : X - HALO] = edges[X]; }

int main(int argc, char** argv) {
    int rank;
    float *u, *v, *edges;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    cudaMalloc(&u, 4 * N), cudaMalloc(&v, 4 * N), cudaMallocHost(&edges, 8 * HALO);
    for (float* each : {u, v}) start<<<N / 256, 256>>>(each, rank);
    for (int round = 0; round < 200; round++) {
        pack<<<1, 2 * HALO>>>(u, edges);
        cudaDeviceSynchronize();
        MPI_Sendrecv_replace(edges, 2 * HALO, MPI_FLOAT, 1 - rank, 0, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        unpack<<<1, 2 * HALO>>>(u, edges);
        for (int t = 0; t < HALO; t++) diffuse<<<N / 256, 256>>>(u, v), heat<<<N / 256, 256>>>(v, 0.01f), std::swap(u, v);
    }
    std::vector<unsigned> bits(N);
    cudaMemcpy(bits.data(), u, 4 * N, cudaMemcpyDeviceToHost);
    unsigned long own = 0, both;
    for (unsigned each : bits) own = own * 31 + each;
    MPI_Reduce(&own, &both, 1, MPI_UNSIGNED_LONG, MPI_BXOR, 0, MPI_COMM_WORLD);
    if (!rank) printf("%lx\n", both);
    MPI_Finalize();
    return cudaGetLastError();
}
