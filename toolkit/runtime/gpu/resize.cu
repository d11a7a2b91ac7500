// Fits images to the canvas, across and then down, giving the bytes of images/filters.py.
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
    long long width, height, padding, filter;  // the padding has red in its lowest byte
    Job each[16];
};

enum { NEAREST, BOX, BILINEAR, HAMMING, BICUBIC, LANCZOS, OPENCV_LINEAR };  // as FILTERS in literals.py

constexpr int BITS = 22, HALF = 1 << (BITS - 1), OPENCV_ONE = 2048;
constexpr double PI = 3.14159265358979323846;

__device__ inline int rounded(int sum) { return sum < 0 ? 0 : sum >> BITS > 255 ? 255 : sum >> BITS; }

__device__ inline double sinc(double x) { return x == 0 ? 1 : sin(x * PI) / (x * PI); }

__device__ inline double radius(int filter) {
    return filter == BOX ? 0.5 : filter == BICUBIC ? 2 : filter == LANCZOS ? 3 : 1;
}

__device__ __noinline__ double curve(int filter, double x) {
    if (filter == BOX) return x > -0.5 && x <= 0.5;
    x = x < 0 ? -x : x;
    if (x >= radius(filter)) return 0;
    if (filter == BILINEAR) return 1 - x;
    if (filter == BICUBIC) return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * -0.5;
    if (filter == LANCZOS) return sinc(x) * sinc(x / 3);
    return x == 0 ? 1 : sinc(x) * (0.54f + 0.46f * cos(x * PI));
}

// Fills the tables. Block y is the axis, and z the image.
extern "C" __global__ void weigh(const __grid_constant__ Jobs jobs) {
    const Job& job = jobs.each[blockIdx.z];
    const int source = blockIdx.y ? job.source_height : job.source_width, filter = jobs.filter;
    const int target = blockIdx.y ? job.inner_height : job.inner_width, at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= target) return;
    int* table = (blockIdx.y ? job.rows : job.columns) + at;
    if (filter == OPENCV_LINEAR) {
        const float centre = (at + 0.5) * (1 / ((double)target / source)) - 0.5, before = floorf(centre);
        table[0] = before;
        table[2 * target] = rintf((1 - (centre - before)) * OPENCV_ONE);
        table[3 * target] = rintf((centre - before) * OPENCV_ONE);
        return;
    }
    if (filter == NEAREST || source == target) {
        table[0] = (2ll * at + 1) * source / (2 * target);
        table[target] = 1;
        table[2 * target] = 1 << BITS;
        return;
    }
    // Pillow's filters are as wide as the reduction.
    const double scale = (double)source / target, reach = scale > 1 ? scale : 1, centre = (at + 0.5) * scale;
    int first = centre - radius(filter) * reach + 0.5, end = centre + radius(filter) * reach + 0.5;
    first = first < 0 ? 0 : first;
    end = end > source ? source : end;
    double sum = 0;
#pragma unroll 1
    for (int i = first; i < end; i++) sum += curve(filter, (i - centre + 0.5) * (1 / reach));
#pragma unroll 1
    for (int i = first; i < end; i++) {
        const double weight = curve(filter, (i - centre + 0.5) * (1 / reach)) / (sum ? sum : 1) * (1 << BITS);
        table[(2 + i - first) * target] = weight < 0 ? weight - 0.5 : weight + 0.5;
    }
    table[0] = first;
    table[target] = end - first;
}

__device__ inline long long inside(int at, long long count) { return at < 0 ? 0 : at < count ? at : count - 1; }

__device__ inline void as_opencv(const Job& job, const int* columns, const int* rows, unsigned char* out) {
    const int across = job.inner_width, down = job.inner_height;
    const long long left = inside(columns[0], job.source_width) * job.column_stride;
    const long long right = inside(columns[0] + 1, job.source_width) * job.column_stride;
    for (int c = 0; c < 3; c++) {
        int total = 2;
        for (int i = 0; i < 2; i++) {
            const unsigned char* line =
                job.source + inside(rows[0] + i, job.source_height) * job.row_stride + c * job.channel_stride;
            const int sum = line[left] * columns[2 * across] + line[right] * columns[3 * across];
            total += (sum >> 4) * rows[(2 + i) * down] >> 16;
        }
        out[c] = total >> 2;
    }
}

__device__ inline void as_pillow(const Job& job, const int* columns, const int* rows, unsigned char* out) {
    const int across = job.inner_width, down = job.inner_height;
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

extern "C" __global__ void fit(const __grid_constant__ Jobs jobs) {
    const Job& job = jobs.each[blockIdx.z];
    const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= jobs.width || y >= jobs.height) return;
    unsigned char* out = job.canvas + (y * jobs.width + x) * 3;
    const int column = x - job.left, row = y - job.top;
    if (column < 0 || column >= job.inner_width || row < 0 || row >= job.inner_height)
        for (int c = 0; c < 3; c++) out[c] = jobs.padding >> 8 * c;
    else if (jobs.filter == OPENCV_LINEAR)
        as_opencv(job, job.columns + column, job.rows + row, out);
    else
        as_pillow(job, job.columns + column, job.rows + row, out);
}
