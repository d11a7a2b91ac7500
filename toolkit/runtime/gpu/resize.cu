// Fits images to the canvas, giving the bytes of Pillow's bilinear resize across and then down.
// After a change, run scripts/make-kernels.

// resizing.py fills these as an array of int64.
struct Job {
    const unsigned char* source;  // the red of the top left pixel
    long long row_stride, column_stride, channel_stride, source_width, source_height;
    unsigned char* canvas;
    // For each axis, [2 + taps, inner size]: the first source pixel, how many, then their weights.
    int *columns, *rows;
    long long left, top, inner_width, inner_height;
};

struct Jobs {
    long long width, height, padding;
    Job each[16];
};

constexpr int BITS = 22, HALF = 1 << (BITS - 1);

__device__ inline int rounded(int sum) { return sum >> BITS > 255 ? 255 : sum >> BITS; }

__device__ inline double triangle(double x) { return x < -1 || x > 1 ? 0 : x < 0 ? 1 + x : 1 - x; }

// Fills the tables, with a filter as wide as the reduction. Block y is the axis, and z the image.
extern "C" __global__ void weigh(const __grid_constant__ Jobs jobs) {
    const Job& job = jobs.each[blockIdx.z];
    const int source = blockIdx.y ? job.source_height : job.source_width;
    const int target = blockIdx.y ? job.inner_height : job.inner_width, at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= target) return;
    int* table = (blockIdx.y ? job.rows : job.columns) + at;
    const double scale = (double)source / target, reach = scale > 1 ? scale : 1, centre = (at + 0.5) * scale;
    int first = centre - reach + 0.5, end = centre + reach + 0.5;
    first = first < 0 ? 0 : first;
    end = source == target ? first + 1 : end > source ? source : end;
    double sum = 0;
#pragma unroll 1
    for (int i = first; i < end; i++) sum += triangle((i - centre + 0.5) * (1 / reach));
#pragma unroll 1
    for (int i = first; i < end; i++)
        table[(2 + i - first) * target] = triangle((i - centre + 0.5) * (1 / reach)) / sum * (1 << BITS) + 0.5;
    table[0] = first;
    table[target] = end - first;
}

extern "C" __global__ void fit(const __grid_constant__ Jobs jobs) {
    const Job& job = jobs.each[blockIdx.z];
    const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= jobs.width || y >= jobs.height) return;
    unsigned char* out = job.canvas + (y * jobs.width + x) * 3;
    const int across = job.inner_width, down = job.inner_height, column = x - job.left, row = y - job.top;
    if (column < 0 || column >= across || row < 0 || row >= down) {
        out[0] = out[1] = out[2] = jobs.padding;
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
