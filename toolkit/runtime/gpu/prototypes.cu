// The weighted sum of an image's prototypes, in a window for each mask.
// After a change, run scripts/make-kernels.

struct Window {
    int left, top, columns, rows, image, start;
};

// prototypes.py fills this as an array of int64. All but the prototypes lie in the host's pinned memory.
struct Job {
    const float* prototypes;
    const Window* windows;
    const float* weights;
    float* sums;
    long long channels, height, width;
};

constexpr int MOST_CHANNELS = 256, BLOCKS = 8;  // blocks for each window

extern "C" __global__ void weigh_prototypes(const Job job) {
    // Each is read across the bus once.
    __shared__ float weights[MOST_CHANNELS];
    __shared__ Window window;
    const int channels = job.channels, width = job.width, plane = job.height * job.width;
    for (int c = threadIdx.x; c < channels; c += blockDim.x) weights[c] = job.weights[blockIdx.x * channels + c];
    if (threadIdx.x == 0) window = job.windows[blockIdx.x];
    __syncthreads();
    const float* corner = job.prototypes + (long long)window.image * channels * plane + window.top * width + window.left;
    for (int i = blockIdx.y * blockDim.x + threadIdx.x; i < window.rows * window.columns; i += BLOCKS * blockDim.x) {
        const float* cell = corner + i / window.columns * width + i % window.columns;
        float sum = 0;
#pragma unroll 8
        for (int c = 0; c < channels; c++) sum += weights[c] * cell[c * plane];
        job.sums[window.start + i] = sum;
    }
}
