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
};

constexpr int MOST = 1024;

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
    __shared__ bool is_kept[MOST];
    const int count = job.count, offset = blockIdx.x * count;
    // A last label of -1 - n means that only the first n boxes are final.
    const int settled = -1 - job.labels[offset + count - 1];
    if (settled < 0) return;
    if (threadIdx.x == 0) used = 0;
    EACH(i, count) {
        box[i] = job.boxes[offset + i];
        score[i] = job.scores[offset + i];
        label[i] = job.labels[offset + i];
        is_kept[i] = score[i] > 0;
    }
    __syncthreads();
    EACH(i, count) {
        if (is_kept[i] && (i + 1 == count || !is_kept[i + 1])) used = i + 1;
        job.boxes[offset + i] = Box{0, 0, 0, 0};
        job.scores[offset + i] = 0;
        job.labels[offset + i] = 0;
    }
    __syncthreads();
    const int end = used;
#pragma unroll 1
    for (int best = 0; best < end; best++) {
        if (!is_kept[best]) continue;
        EACH(i, end) {
            if (i > best && i >= settled && label[i] == label[best] && overlap(box[i], box[best], job.iou))
                is_kept[i] = false;
        }
        if (best + 1 >= settled) __syncthreads();
    }
    __syncthreads();
    EACH(i, end) {
        if (!is_kept[i]) continue;
        int place = offset;
        for (int before = 0; before < i; before++) place += is_kept[before];
        job.boxes[place] = box[i];
        job.scores[place] = score[i];
        job.labels[place] = label[i];
    }
}
