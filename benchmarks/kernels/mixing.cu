// Each kernel can be undone, so a launch that is lost or out of order still shows after a million more.
#define EACH(i, n) int i = blockIdx.x * blockDim.x + threadIdx.x; if (i < n)

extern "C" __global__ void add(const unsigned* x, unsigned* y, int n) { EACH(i, n) y[i] += x[i]; }
extern "C" __global__ void multiply(const unsigned* x, unsigned* y, int n) { EACH(i, n) y[i] = 69069 * y[i] + x[i]; }
extern "C" __global__ void rotate(const unsigned* x, unsigned* y, int n) {
    EACH(i, n) y[i] = (y[i] << 5 | y[i] >> 27) ^ x[i];
}
extern "C" __global__ void shift(const unsigned* x, unsigned* y, int n) { EACH(i, n - 1) y[i] ^= x[i + 1]; }
