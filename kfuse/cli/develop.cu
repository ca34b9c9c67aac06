// Develops a camera's raw frame in five steps, each written as if the others did not exist.

__device__ int pixel() { return blockIdx.x * blockDim.x + threadIdx.x; }

__global__ void decode(const unsigned short* raw, float white, float* out, int n) {
    int i = pixel();
    if (i < n) out[i] = raw[i] / white;
}

__global__ void subtract_dark(const float* image, const float* dark, float* out, int n) {
    int i = pixel();
    if (i < n) out[i] = fmaxf(image[i] - dark[i], 0.0f);
}

__global__ void expose(const float* image, float gain, float* out, int n) {
    int i = pixel();
    if (i >= n) return;
    out[i] = gain * image[i];
}

__global__ void compress(const float* image, float* out, int n) {
    int i = pixel();
    if (i < n) out[i] = image[i] / (1.0f + image[i]);
}

__global__ void add_contrast(const float* image, float* out, int n) {
    int i = pixel();
    if (i < n) out[i] = image[i] * image[i] * (3.0f - 2.0f * image[i]);
}
