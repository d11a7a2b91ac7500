// From a graph's candidates to final boxes: select, sort, suppress and emit. blockIdx.y is the image.
// Each step's work grows with the candidates that pass the threshold, and is spread over the whole GPU.
// After a change, run scripts/make-kernels.

struct __align__(16) Box {
    float x1, y1, x2, y2;
};

// A rotated box as ProbIoU sees it: its centre, its covariance, and a sixth of its area.
struct Gaussian {
    float x, y, xx, yy, xy, area;
};

// What differs from one run of a CUDA graph to the next. The results lie in the host's pinned memory.
struct Order {
    int* counts;
    int* passed;
    Box* boxes;
    float* scores;
    int* labels;
    float* further;
    float thresholds[1];  // one for each image
};

struct Tally {
    int passed, tickets;
};

// A score's bits and then the row's, inverted: the greater key is the better box, and ties go to the first.
typedef unsigned long long Key;

enum State { OPEN, KEPT, DROPPED };

// nms.py fills this as an array of int64.
struct Job {
    const float* boxes;
    const float* scores;
    const float* labels;
    const float* further;  // `width` numbers for each row, such as its keypoints
    long long is_table;  // the first three are columns of one table. Otherwise the labels are int32.
    long long rows, width;
    long long room;  // for the best of an image's candidates
    double limit;  // of the IoU, or for rotated boxes of the Bhattacharyya distance
    long long is_agnostic, is_rotated;
    const Order* order;
    Tally* tallies;
    Key* keys;
    // The rest are in the order of the scores.
    Box* extents;  // outside which a candidate overlaps nothing
    int* groups;  // a candidate is suppressed only within its own
    int* origins;  // its row
    int* states;
    Gaussian* gaussians;
};

constexpr unsigned ALL = 0xffffffffu;
constexpr int LANES = 32;
// Threads in a block, and the candidates that a warp sorts at once. nms.py has the same.
constexpr int SELECT_THREADS = 1024, SORT_THREADS = 256, SUPPRESS_THREADS = 512, EMIT_THREADS = 256, HELD = 4;
constexpr float TINY = 1e-7f;

__device__ inline int lane() { return threadIdx.x % LANES; }
__device__ inline int warp() { return threadIdx.x / LANES; }
__device__ inline int lanes_before(unsigned lanes) { return __popc(lanes & ((1u << lane()) - 1)); }

__device__ inline int warp_sum(int value) {
    for (int apart = LANES / 2; apart; apart /= 2) value += __shfl_xor_sync(ALL, value, apart);
    return value;
}

__device__ inline long long in_batch(const Job& job, int row) { return blockIdx.y * job.rows + row; }
__device__ inline int sorted_count(const Job& job) { return min(job.tallies[blockIdx.y].passed, (int)job.room); }

__device__ inline float score_of(const Job& job, int row) {
    return job.scores[in_batch(job, row) * (job.is_table ? 6 : 1)];
}

__device__ inline int label_of(const Job& job, int row) {
    return job.is_table ? (int)job.labels[in_batch(job, row) * 6] : ((const int*)job.labels)[in_batch(job, row)];
}

__device__ inline Box box_of(const Job& job, int row) {
    const float* corners = job.boxes + in_batch(job, row) * (job.is_table ? 6 : 4);
    return Box{corners[0], corners[1], corners[2], corners[3]};
}

// One block for each image, so that no counter must be cleared between runs.
extern "C" __global__ void __launch_bounds__(SELECT_THREADS) select_passing(const Job job) {
    constexpr int AT_ONCE = 9;  // loads in flight. A YOLO at 640 takes one round.
    __shared__ int passed;
    if (threadIdx.x == 0) passed = 0;
    const float threshold = job.order->thresholds[blockIdx.y];
    const int rows = job.rows;
    Key* keys = job.keys + in_batch(job, 0);
    __syncthreads();
    for (int first = 0; first < rows; first += AT_ONCE * SELECT_THREADS) {
        float scores[AT_ONCE];
#pragma unroll
        for (int k = 0; k < AT_ONCE; k++) {
            const int row = first + k * SELECT_THREADS + threadIdx.x;
            scores[k] = row < rows ? score_of(job, row) : 0;
        }
#pragma unroll
        for (int k = 0; k < AT_ONCE; k++) {
            const bool passes = scores[k] >= threshold && scores[k] > 0;
            const unsigned passing = __ballot_sync(ALL, passes);
            if (!passing) continue;
            const int place = __shfl_sync(ALL, lane() ? 0 : atomicAdd(&passed, __popc(passing)), 0);
            const unsigned row = first + k * SELECT_THREADS + threadIdx.x;
            if (passes) keys[place + lanes_before(passing)] = (Key)__float_as_uint(scores[k]) << 32 | ~row;
        }
    }
    __syncthreads();
    if (threadIdx.x == 0) job.tallies[blockIdx.y] = Tally{passed, 0};
}

// The same operations as in toolkit/runtime/nms.py, here and in the two tests of overlap.
__device__ inline Gaussian gaussian_of(const float* box) {
    const float along = box[2] * box[2] / 12, across = box[3] * box[3] / 12, c = cosf(box[4]), s = sinf(box[4]);
    return Gaussian{box[0], box[1], along * c * c + across * s * s, along * s * s + across * c * c,
                    (along - across) * c * s, fabsf(box[2] * box[3]) / 6};
}

__device__ inline void put(const Job& job, int row, int rank) {
    const long long at = blockIdx.y * job.room + rank;
    Box extent = box_of(job, row);
    if (job.is_rotated) {
        const Gaussian own = job.gaussians[at] = gaussian_of(job.further + in_batch(job, row) * 5);
        const float x = 2 * sqrtf((float)job.limit * own.xx), y = 2 * sqrtf((float)job.limit * own.yy);
        extent = Box{own.x - x, own.y - y, own.x + x, own.y + y};
    }
    job.extents[at] = extent;
    job.groups[at] = job.is_agnostic ? 0 : label_of(job, row);
    job.origins[at] = row;
    job.states[at] = OPEN;
}

// A candidate's rank is the number of better ones. Counting them needs no barrier, so it takes one launch.
extern "C" __global__ void __launch_bounds__(SORT_THREADS) sort(const Job job) {
    constexpr int EACH_BLOCK = SORT_THREADS / LANES * HELD;
    const int passed = job.tallies[blockIdx.y].passed;
    const Key* __restrict__ keys = job.keys + in_batch(job, 0);
    for (int first = blockIdx.x * EACH_BLOCK + warp() * HELD; first < passed; first += gridDim.x * EACH_BLOCK) {
        Key own[HELD];
        int better[HELD] = {};
#pragma unroll
        for (int k = 0; k < HELD; k++) own[k] = keys[min(first + k, passed - 1)];
#pragma unroll 8
        for (int other = lane(); other < passed; other += LANES) {
            const Key key = keys[other];
#pragma unroll
            for (int k = 0; k < HELD; k++) better[k] += key > own[k];
        }
        int rank = 0, row = 0;
#pragma unroll
        for (int k = 0; k < HELD; k++) {
            const int sum = warp_sum(better[k]);
            if (lane() == k) rank = sum, row = ~(unsigned)own[k];
        }
        if (lane() < HELD && first + lane() < passed && rank < job.room) put(job, row, rank);
    }
}

__device__ inline bool boxes_overlap(const Box& a, const Box& b, float iou) {
    const float width = fminf(a.x2, b.x2) - fmaxf(a.x1, b.x1), height = fminf(a.y2, b.y2) - fmaxf(a.y1, b.y1);
    const float shared = fmaxf(width, 0) * fmaxf(height, 0);
    return shared / ((a.x2 - a.x1) * (a.y2 - a.y1) + (b.x2 - b.x1) * (b.y2 - b.y1) - shared) > iou;
}

__device__ inline bool gaussians_overlap(const Gaussian& a, const Gaussian& b, float distance) {
    const float xx = a.xx + b.xx, yy = a.yy + b.yy, xy = a.xy + b.xy, dx = a.x - b.x, dy = a.y - b.y;
    const float determinant = fmaxf(xx * yy - xy * xy, 0) + TINY;
    const float apart = (xx * dy * dy + yy * dx * dx - 2 * xy * dx * dy) / determinant;
    return 0.25f * apart + 0.5f * logf(determinant / (a.area * b.area + TINY)) < distance;
}

// Waits until one of the rivals is kept, or all of them are dropped.
__device__ inline bool is_any_kept(const volatile int* states, const int* rivals, int count) {
    __syncwarp();
    while (true) {
        bool is_kept = false, is_open = false;
        for (int at = lane(); at < count; at += LANES) {
            const int state = states[rivals[at]];
            is_kept |= state == KEPT;
            is_open |= state == OPEN;
        }
        if (__any_sync(ALL, is_kept)) return true;
        if (!__any_sync(ALL, is_open)) return false;
        __nanosleep(40);
    }
}

constexpr int SCANNED = 4, MOST_RIVALS = 2 * SCANNED * LANES;  // loads in flight; rivals listed before a wait

// A whole warp looks through the better candidates, and lists those that overlap this one.
__device__ inline bool loses(const Job& job, int rank, int* rivals) {
    const long long base = blockIdx.y * job.room;
    const Box* __restrict__ extents = job.extents + base;
    const int* __restrict__ groups = job.groups + base;
    const Box own = extents[rank];
    const int group = groups[rank];
    const float limit = job.limit;
    int count = 0;
    for (int first = 0; first < rank; first += SCANNED * LANES) {
        unsigned touching = 0;
#pragma unroll
        for (int k = 0; k < SCANNED; k++) {
            const int other = min(first + k * LANES + lane(), rank);
            const Box box = extents[other];
            const bool is_near = (box.x1 < own.x2) & (box.x2 > own.x1) & (box.y1 < own.y2) & (box.y2 > own.y1);
            touching |= (is_near & (groups[other] == group) & (other < rank)) << k;
        }
        while (__any_sync(ALL, touching)) {
            const int other = first + (__ffs(touching) - 1) * LANES + lane();
            const bool is_rival = touching && (job.is_rotated
                ? gaussians_overlap(job.gaussians[base + other], job.gaussians[base + rank], limit)
                : boxes_overlap(extents[other], own, limit));
            const unsigned found = __ballot_sync(ALL, is_rival);
            if (is_rival) rivals[count + lanes_before(found)] = other;
            count += __popc(found);
            touching &= touching - 1;
        }
        if (count && job.is_rotated) return true;  // by Ultralytics' rule, whatever becomes of the rival
        if (count > MOST_RIVALS - SCANNED * LANES) {
            if (is_any_kept(job.states + base, rivals, count)) return true;
            count = 0;
        }
    }
    return count && is_any_kept(job.states + base, rivals, count);
}

// Greedy NMS with every candidate at once: each waits only for the better ones that overlap it.
// A running block takes the next ranks by a ticket, so whatever a warp waits for is running too.
extern "C" __global__ void __launch_bounds__(SUPPRESS_THREADS) suppress(const Job job) {
    constexpr int WARPS = SUPPRESS_THREADS / LANES;
    __shared__ int ticket, rivals[WARPS][MOST_RIVALS];
    const int count = sorted_count(job), tickets = (count + WARPS - 1) / WARPS;
    volatile int* states = job.states + blockIdx.y * job.room;
    if (blockIdx.x >= tickets) return;
    do {
        __syncthreads();
        if (threadIdx.x == 0) ticket = atomicAdd(&job.tallies[blockIdx.y].tickets, 1);
        __syncthreads();
        if (ticket >= tickets) return;
        const int rank = ticket * WARPS + warp();
        if (rank < count) {
            const bool is_dropped = loses(job, rank, rivals[warp()]);
            if (lane() == 0) states[rank] = is_dropped ? DROPPED : KEPT;
        }
    } while (tickets > gridDim.x);  // or else there is a block for each
}

// Only the kept rows cross the bus.
extern "C" __global__ void __launch_bounds__(EMIT_THREADS) emit(const Job job) {
    constexpr int WARPS = EMIT_THREADS / LANES;
    __shared__ int earlier[WARPS], own[WARPS], rows[EMIT_THREADS];
    const Order order = *job.order;
    const int count = sorted_count(job), first = blockIdx.x * EMIT_THREADS, rank = first + threadIdx.x;
    if (first && first >= count) return;
    const long long base = blockIdx.y * job.room;
    const bool is_kept = rank < count && job.states[base + rank] == KEPT;
    const int row = rank < count ? job.origins[base + rank] : 0;
    int kept_earlier = 0;
#pragma unroll 4
    for (int other = threadIdx.x; other < first; other += EMIT_THREADS) kept_earlier += job.states[base + other] == KEPT;
    kept_earlier = warp_sum(kept_earlier);
    const unsigned kept = __ballot_sync(ALL, is_kept);
    if (lane() == 0) earlier[warp()] = kept_earlier, own[warp()] = __popc(kept);
    __syncthreads();
    int start = 0, total = 0, place = lanes_before(kept);
    for (int each = 0; each < WARPS; each++) {
        start += earlier[each];
        total += own[each];
        place += each < warp() ? own[each] : 0;
    }
    if (is_kept) {
        const Box box = box_of(job, row);
        const float score = score_of(job, row);
        const int label = label_of(job, row);
        order.boxes[base + start + place] = box;
        order.scores[base + start + place] = score;
        order.labels[base + start + place] = label;
        rows[place] = row;
    }
    if (threadIdx.x == 0 && first + EMIT_THREADS >= count) {
        order.counts[blockIdx.y] = start + total;
        order.passed[blockIdx.y] = job.tallies[blockIdx.y].passed;
    }
    __syncthreads();
    const int width = job.width;
    const float* __restrict__ further = job.further;
    float* __restrict__ target = order.further + (base + start) * width;
#pragma unroll 4
    for (int at = threadIdx.x; at < total * width; at += EMIT_THREADS)
        target[at] = further[in_batch(job, rows[at / width]) * width + at % width];
}
