// Finishes, in place, the NMS that a graph's fixed steps left open. A block takes one image.
// After a change, run scripts/make-kernels.

struct Box {
    float x1, y1, x2, y2;
};

// nms.py fills this as an array of int64.
struct Job {
    Box* boxes;
    float* scores;
    int* labels;
    long long count;
    double iou;
    float* further;  // a row of `width` numbers for each box, such as its keypoints
    long long width;
};

// Boxes are settled a tile at a time, since a barrier for each box would take several times as long.
constexpr int MOST = 1024, TILE = 32;
constexpr int HELD = 4;  // numbers that a thread moves in one round

// The same operations as the CPU's, so that the two agree at the threshold.
__device__ inline bool overlap(const Box& a, const Box& b, float iou) {
    const float width = fminf(a.x2, b.x2) - fmaxf(a.x1, b.x1), height = fminf(a.y2, b.y2) - fmaxf(a.y1, b.y1);
    if (!(width > 0 && height > 0)) return false;
    const float shared = width * height;
    return shared / ((a.x2 - a.x1) * (a.y2 - a.y1) + (b.x2 - b.x1) * (b.y2 - b.y1) - shared) > iou;
}

#define EACH(i, end) _Pragma("unroll 1") for (int i = threadIdx.x; i < end; i += blockDim.x)

extern "C" __global__ void finish(const Job job) {
    __shared__ Box box[MOST];
    __shared__ float score[MOST];
    __shared__ int label[MOST], used;
    __shared__ bool is_open[MOST];  // no box of an earlier tile has suppressed it
    __shared__ unsigned rivals[MOST];  // a bit for each better box of its own tile that overlaps it
    __shared__ unsigned kept[MOST / TILE];  // a bit for each box
    const int count = job.count, offset = blockIdx.x * count;
    // A last label of -1 - n means that only the first n boxes are final.
    const int settled = -1 - job.labels[offset + count - 1];
    if (settled < 0) return;
    if (threadIdx.x == 0) used = 0;
    EACH(i, count) {
        box[i] = job.boxes[offset + i];
        score[i] = job.scores[offset + i];
        label[i] = job.labels[offset + i];
        is_open[i] = score[i] > 0;
    }
    __syncthreads();
    EACH(i, count) {
        if (is_open[i] && (i + 1 == count || !is_open[i + 1])) used = i + 1;
        job.boxes[offset + i] = Box{0, 0, 0, 0};
        job.scores[offset + i] = 0;
        job.labels[offset + i] = 0;
    }
    __syncthreads();
    const int end = used;
    const float iou = job.iou;
    EACH(i, end) {
        unsigned bits = 0;
        for (int j = i - i % TILE; j < i && i >= settled; j++)
            if (label[j] == label[i] && overlap(box[i], box[j], iou)) bits |= 1u << j % TILE;
        rivals[i] = bits;
    }
    __syncthreads();
#pragma unroll 1
    for (int first = 0; first < end; first += TILE) {
        if (threadIdx.x == 0) {
            unsigned bits = 0;
#pragma unroll 8
            for (int at = 0; at < TILE; at++)
                if (first + at < end && is_open[first + at] & !(rivals[first + at] & bits)) bits |= 1u << at;
            kept[first / TILE] = bits;
        }
        __syncthreads();
        const unsigned winners = kept[first / TILE];
        EACH(i, end) {
            if (i < first + TILE || i < settled || !is_open[i]) continue;
            const Box mine = box[i];
            const int my_label = label[i];
            bool loses = false;
#pragma unroll 4
            for (int at = 0; at < TILE; at++)
                loses |= winners >> at & 1 && label[first + at] == my_label && overlap(mine, box[first + at], iou);
            is_open[i] = !loses;
        }
        __syncthreads();
    }
    EACH(i, end) {
        const unsigned bits = kept[i / TILE], own = 1u << i % TILE;
        if (!(bits & own)) continue;
        int place = offset + __popc(bits & (own - 1));
#pragma unroll 1
        for (int tile = 0; tile < i / TILE; tile++) place += __popc(kept[tile]);
        job.boxes[place] = box[i];
        job.scores[place] = score[i];
        job.labels[place] = label[i];
        rivals[place - offset] = i;  // from here on, the row that each kept box came from
    }
    const int width = job.width;
    if (!width) return;
    int total = 0;
#pragma unroll 1
    for (int tile = 0; tile * TILE < end; tile++) total += __popc(kept[tile]) * width;
    __syncthreads();
    // Rows only move up, so no round overwrites what a later one has still to read.
    float* rows = job.further + (long long)offset * width;
#pragma unroll 1
    for (int first = settled * width; first < total; first += HELD * blockDim.x) {
        float held[HELD];
        for (int k = 0, at = first + threadIdx.x; k < HELD; k++, at += blockDim.x)
            if (at < total) held[k] = rows[rivals[at / width] * width + at % width];
        __syncthreads();
        for (int k = 0, at = first + threadIdx.x; k < HELD; k++, at += blockDim.x)
            if (at < total) rows[at] = held[k];
    }
}
