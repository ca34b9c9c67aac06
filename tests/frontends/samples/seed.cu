// Small kernels that between them use much of PTX.
struct Box { float* data; int size; short tag; };
__constant__ float weights[3] = {1, 0.5f, -2};
__device__ int counts[4] = {1, 2};
__device__ int* cursor = counts + 1;

__device__ __noinline__ Box grown(Box box, int by) { box.size += by; return box; }
__device__ int steps(int n) { return n < 2 ? n : steps(n - 1) + steps(n - 2); }

__global__ void calls(Box box, int n) {
    box.data[grown(box, n).size] = weights[n % 3] + steps(n);
    printf("%d\n", *cursor);
}

__global__ void __launch_bounds__(256) sums(const float4* x, float* total, int n) {
    __shared__ float tile[256];
    extern __shared__ int spare[];
    float sum = 0;
    for (int i = threadIdx.x; i < n; i += blockDim.x) sum += x[i].x * x[i].w;
    tile[threadIdx.x] = __shfl_down_sync(~0u, sum, 1);
    spare[n] = __syncthreads_count(sum > 0) + __ballot_sync(~0u, n);
    atomicAdd(total, tile[n]);
    atomicCAS(counts, spare[0], n);
}

__global__ void mixed(double* x, unsigned char* bytes, long long* wide, unsigned n, bool flag) {
    int local[8] = {};
    local[n & 7] = __popc(n) + __clz(n) + __byte_perm(n, bytes[1], 0x1230) + __funnelshift_l(n, n, bytes[2]);
    wide[0] = __mul64hi(wide[1], wide[2]) / local[bytes[0] & 7] + (long long)x[1];
    x[0] = flag ? sqrt(x[2]) : fmaxf(__expf(x[3]), n / 7);
}
