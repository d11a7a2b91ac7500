// A video frame as NVDEC gives it, to RGB. After a change, run scripts/make-kernels.

// nvdec.py fills this as an array of int64.
struct Job {
    const unsigned char *luma, *chroma;
    unsigned char* rgb;
    long long width, height, black;
    // In 16-bit fixed point.
    long long gain, red_v, green_u, green_v, blue_u;
};

__device__ inline int byte(int fixed) { return fixed < 0 ? 0 : fixed >> 16 > 255 ? 255 : fixed >> 16; }

extern "C" __global__ void to_rgb(const Job job) {
    const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= job.width || y >= job.height) return;
    const unsigned char* pair = job.chroma + y / 2 * job.width + x / 2 * 2;
    const int u = pair[0] - 128, v = pair[1] - 128;
    const int grey = (job.luma[y * job.width + x] - job.black) * job.gain + (1 << 15);
    unsigned char* out = job.rgb + (y * job.width + x) * 3;
    out[0] = byte(grey + job.red_v * v);
    out[1] = byte(grey - job.green_u * u - job.green_v * v);
    out[2] = byte(grey + job.blue_u * u);
}
