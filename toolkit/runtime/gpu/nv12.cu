// A video frame as NVDEC gives it, to RGB. After a change, run scripts/make-kernels.

// nvdec.c fills this.
struct Job {
    const unsigned char *luma, *chroma;
    unsigned char* rgb;
    long long pitch, width, height;
    long long shown_width;  // once its pixels are square
    long long black;
    // In 16-bit fixed point.
    long long gain, red_v, green_u, green_v, blue_u;
};

__device__ inline int byte(int fixed) { return fixed < 0 ? 0 : fixed >> 16 > 255 ? 255 : fixed >> 16; }

extern "C" __global__ void to_rgb(const Job job) {
    const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= job.shown_width || y >= job.height) return;
    // Where it lies among the stored pixels, in 256ths of one.
    const int last = job.width - 1, centre = (2 * x + 1.0f) * job.width / job.shown_width * 128 + 0.5f;
    const int at = job.shown_width == job.width ? 256 * x : min(max(centre - 128, 0), 256 * last);
    const int left = at / 256, share = at % 256;
    const unsigned char* row = job.luma + y * job.pitch;
    const int luma = (row[left] * (256 - share) + row[min(left + 1, last)] * share + 128) / 256;
    const unsigned char* pair = job.chroma + y / 2 * job.pitch + (at + 128) / 512 * 2;
    const int u = pair[0] - 128, v = pair[1] - 128;
    const int grey = (luma - job.black) * job.gain + (1 << 15);
    unsigned char* out = job.rgb + (y * job.shown_width + x) * 3;
    out[0] = byte(grey + job.red_v * v);
    out[1] = byte(grey - job.green_u * u - job.green_v * v);
    out[2] = byte(grey + job.blue_u * u);
}
