// One step of the heat equation on a square plate, whose edge keeps its temperature.

__global__ void heat(const float* u, float* next, int n) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y, at = y * n + x;
    if (x > 0 && y > 0 && x < n - 1 && y < n - 1)
        next[at] = u[at] + 0.2f * (u[at - 1] + u[at + 1] + u[at - n] + u[at + n] - 4 * u[at]);
}
