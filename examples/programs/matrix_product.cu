// A layer of a network: a tiled matrix product, a bias and a rectifier. Small integers keep the floats exact.
//     kfuse run matrix_product.cu --report

#include <iostream>
#include <vector>

constexpr int TILE = 16;

struct Matrix {
    float* data;
    int rows, columns;
    __device__ float& operator()(int row, int column) const { return data[row * columns + column]; }
};

__global__ void multiply(Matrix a, Matrix b, Matrix c) {
    __shared__ float left[TILE][TILE], right[TILE][TILE];
    const int x = threadIdx.x, y = threadIdx.y, column = blockIdx.x * TILE + x, row = blockIdx.y * TILE + y;
    float sum = 0;
    for (int start = 0; start < a.columns; start += TILE) {
        left[y][x] = row < a.rows && start + x < a.columns ? a(row, start + x) : 0;
        right[y][x] = start + y < b.rows && column < b.columns ? b(start + y, column) : 0;
        __syncthreads();
        for (int k = 0; k < TILE; ++k) sum += left[y][k] * right[k][x];
        __syncthreads();
    }
    if (row < c.rows && column < c.columns) c(row, column) = sum;
}

__global__ void add_bias(Matrix c, Matrix bias) {
    const int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y * blockDim.y + threadIdx.y;
    if (row < c.rows && column < c.columns) c(row, column) += bias(0, column);
}

__global__ void rectify(float* x, int n) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] = fmaxf(x[i], 0);
}

// Element k is k % period - period / 2.
Matrix sawtooth(int rows, int columns, int period) {
    std::vector<float> values(rows * columns);
    for (size_t k = 0; k < values.size(); ++k) values[k] = int(k % period) - period / 2;
    Matrix matrix{nullptr, rows, columns};
    cudaMalloc(&matrix.data, values.size() * sizeof(float));
    cudaMemcpy(matrix.data, values.data(), values.size() * sizeof(float), cudaMemcpyHostToDevice);
    return matrix;
}

int main() {
    const int m = 70, k = 50, n = 90;
    const Matrix a = sawtooth(m, k, 7), b = sawtooth(k, n, 11), bias = sawtooth(1, n, 5), c = sawtooth(m, n, 1);

    const dim3 block(TILE, TILE), grid((n + TILE - 1) / TILE, (m + TILE - 1) / TILE);
    multiply<<<grid, block>>>(a, b, c);
    add_bias<<<grid, block>>>(c, bias);
    rectify<<<(m * n + 127) / 128, 128>>>(c.data, m * n);

    std::vector<float> result(m * n);
    const cudaError_t status = cudaMemcpy(result.data(), c.data, m * n * sizeof(float), cudaMemcpyDeviceToHost);
    long long checksum = 0;
    for (int i = 0; i < m * n; ++i) checksum += (i + 1LL) * int(result[i]);
    std::cout << "checksum of " << m << " x " << n << ": " << checksum << "\n" << cudaGetErrorString(status) << "\n";
    return status;
}
