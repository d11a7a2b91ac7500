// Fits one image to the canvas, giving the bytes of Pillow's bilinear resize across and then down.
// After a change, run scripts/make-resize.

// resizing.py fills this as an array of int64.
struct Job {
    const unsigned char* source;  // the red of the top left pixel
    long long row_stride, column_stride, channel_stride;
    unsigned char* canvas;
    long long width, height, padding;
    // For each axis, [2 + taps, inner size]: the first source pixel, how many, then their weights.
    const int *columns, *rows;
    long long left, top, inner_width, inner_height;
};

constexpr int BITS = 22, HALF = 1 << (BITS - 1);

__device__ inline int rounded(int sum) { return sum >> BITS > 255 ? 255 : sum >> BITS; }

extern "C" __global__ void fit(const Job job) {
    const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= job.width || y >= job.height) return;
    unsigned char* out = job.canvas + (y * job.width + x) * 3;
    const int across = job.inner_width, down = job.inner_height, column = x - job.left, row = y - job.top;
    if (column < 0 || column >= across || row < 0 || row >= down) {
        out[0] = out[1] = out[2] = job.padding;
        return;
    }
    const int *columns = job.columns + column, *rows = job.rows + row;
    const unsigned char* line = job.source + rows[0] * job.row_stride + columns[0] * job.column_stride;
    int total[3] = {HALF, HALF, HALF};
#pragma unroll 1
    for (int i = 0; i < rows[down]; i++, line += job.row_stride) {
        const unsigned char* pixel = line;
        int sum[3] = {HALF, HALF, HALF};
#pragma unroll 1
        for (int j = 0; j < columns[across]; j++, pixel += job.column_stride)
            for (int c = 0; c < 3; c++) sum[c] += pixel[c * job.channel_stride] * columns[(2 + j) * across];
        // Pillow rounds to a byte between its two passes.
        for (int c = 0; c < 3; c++) total[c] += rounded(sum[c]) * rows[(2 + i) * down];
    }
    for (int c = 0; c < 3; c++) out[c] = rounded(total[c]);
}
