// From a graph's candidates to final boxes: select, rank, suppress and emit.
// blockIdx.x is the image, so that the images of a batch share the GPU and wait side by side.
// Each step's work grows with the candidates that pass the threshold, and is spread over the whole GPU.
// After a change, run scripts/make-kernels.

struct __align__(16) Box {
    float x1, y1, x2, y2;
};

// A rotated box as ProbIoU sees it: its centre, its covariance, and a sixth of its area.
struct Gaussian {
    float x, y, xx, yy, xy, area;
};

// What differs from one run of a CUDA graph to the next, for one image. With no scale, boxes stay on the canvas.
struct Order {
    float threshold, left, top, scale_x, scale_y, width, height;
};

// In the host's pinned memory.
struct Results {
    int* counts;
    int* passed;
    Box* boxes;
    float* scores;
    int* labels;
    float* further;
};

struct Tally {
    int passed, tickets;
};

// A score's bits and then the row's, inverted: the greater key is the better box, and ties go to the first.
typedef unsigned long long Key;

enum State : unsigned char { OPEN, KEPT, DROPPED };

// nms.py fills this as an array of int64.
struct Job {
    const float* boxes;
    const float* scores;
    const float* labels;
    const float* further;  // `width` numbers for each row, such as its keypoints
    long long is_table;  // the first three are columns of one table. Otherwise the labels are int32.
    long long rows, width;
    long long room;  // for the best of an image's candidates
    long long side;  // the canvas's longer one
    double limit;  // of the IoU, or for rotated boxes of the Bhattacharyya distance
    long long is_agnostic, is_rotated;
    const Order* orders;
    Results results;
    Tally* tallies;
    int* run_lengths;
    // From here on, each image has whole runs. Its rows are selected and sorted a run at a time.
    Key* keys;
    // The rest are in the order of the ranks.
    unsigned* sketches;
    Box* extents;  // outside which a candidate overlaps nothing
    int* groups;  // a candidate is suppressed only within its own
    int* origins;  // its row
    unsigned char* states;
    Gaussian* gaussians;
};

constexpr unsigned ALL = 0xffffffffu;
constexpr int LANES = 32;
// Threads in a block: of the first kernel, and of the others. nms.py has the same.
constexpr int RUN = 1024, THREADS = 256;
constexpr float TINY = 1e-7f;

__device__ inline int lane() { return threadIdx.x % LANES; }
__device__ inline int warp() { return threadIdx.x / LANES; }
__device__ inline int lanes_before(unsigned lanes) { return __popc(lanes & ((1u << lane()) - 1)); }

__device__ inline int warp_sum(int value) {
    for (int apart = LANES / 2; apart; apart /= 2) value += __shfl_xor_sync(ALL, value, apart);
    return value;
}

__device__ inline int run_count(const Job& job) { return ((int)job.rows + RUN - 1) / RUN; }
__device__ inline long long scratch_start(const Job& job) { return (long long)blockIdx.x * run_count(job) * RUN; }
__device__ inline long long in_batch(const Job& job, int row) { return blockIdx.x * job.rows + row; }
__device__ inline int sorted_count(const Job& job) { return min(job.tallies[blockIdx.x].passed, (int)job.room); }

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

// Sorts each run's passing rows, by merging ever longer halves.
extern "C" __global__ void __launch_bounds__(RUN) select_passing(const Job job) {
    __shared__ Key keys[2][RUN];
    __shared__ int passed;
    const int own = threadIdx.x, row = blockIdx.y * RUN + own;
    const float score = row < job.rows ? score_of(job, row) : 0, threshold = job.orders[blockIdx.x].threshold;
    if (own == 0) passed = 0;
    __syncthreads();
    const bool passes = score >= threshold && score > 0;
    const unsigned passing = __ballot_sync(ALL, passes);
    const int place = __shfl_sync(ALL, lane() ? 0 : atomicAdd(&passed, __popc(passing)), 0);
    if (passes) keys[0][place + lanes_before(passing)] = (Key)__float_as_uint(score) << 32 | ~(unsigned)row;
    __syncthreads();
    const int count = passed;
    int turn = 0;
    for (int width = 1; width < count; width *= 2, turn ^= 1) {
        if (own < count) {
            const Key key = keys[turn][own];
            const int other = (own & -width) ^ width, end = min(other + width, count);
            int after = other;  // the other half's better keys end here
            for (int step = width; step; step /= 2)
                if (after + step <= end && keys[turn][after + step - 1] > key) after += step;
            keys[turn ^ 1][(own & ~width) + after - other] = key;
        }
        __syncthreads();
    }
    if (own < count) job.keys[scratch_start(job) + row] = keys[turn][own];
    if (own == 0) job.run_lengths[blockIdx.x * run_count(job) + blockIdx.y] = count;
}

// Four corners in 7 bits each. One subtraction then compares all four, since each has a guard bit above it.
constexpr unsigned GUARDS = 0x80808080u;

__device__ inline unsigned sketch(const Job& job, const Box& box) {
    const float scale = 128.0f / job.side;
    const auto cell = [scale](float value) { return (unsigned)fminf(fmaxf(value * scale, 0), 127); };
    return (127 - cell(box.x1)) | (127 - cell(box.y1)) << 8 | cell(box.x2) << 16 | cell(box.y2) << 24;
}

__device__ inline bool covers(unsigned guarded, unsigned sketch) { return !(~(guarded - sketch) & GUARDS); }

// The same operations as in toolkit/runtime/nms.py, here and in the two tests of overlap.
__device__ inline Gaussian gaussian_of(const float* box) {
    const float along = box[2] * box[2] / 12, across = box[3] * box[3] / 12, c = cosf(box[4]), s = sinf(box[4]);
    return Gaussian{box[0], box[1], along * c * c + across * s * s, along * s * s + across * c * c,
                    (along - across) * c * s, fabsf(box[2] * box[3]) / 6};
}

__device__ inline void put(const Job& job, int row, int rank) {
    const long long at = scratch_start(job) + rank;
    Box extent = box_of(job, row);
    if (job.is_rotated) {
        const Gaussian own = job.gaussians[at] = gaussian_of(job.further + in_batch(job, row) * 5);
        const float x = 2 * sqrtf((float)job.limit * own.xx), y = 2 * sqrtf((float)job.limit * own.yy);
        extent = Box{own.x - x, own.y - y, own.x + x, own.y + y};
    }
    job.sketches[at] = sketch(job, extent) | GUARDS;
    job.extents[at] = extent;
    job.groups[at] = job.is_agnostic ? 0 : label_of(job, row);
    job.origins[at] = row;
    job.states[at] = OPEN;
}

// A candidate's rank is the number of better ones in all the runs.
extern "C" __global__ void __launch_bounds__(THREADS) rank_passing(const Job job) {
    constexpr int AT_ONCE = 9;  // searches in flight. A YOLO at 640 has this many runs.
    const int runs = run_count(job), at = blockIdx.y * THREADS + threadIdx.x;
    const int* __restrict__ lengths = job.run_lengths + blockIdx.x * runs;
    const Key* __restrict__ keys = job.keys + scratch_start(job);
    const Key key = keys[at];
    const bool passes = at % RUN < lengths[at / RUN];
    if (at && !passes) return;
    int rank = 0, passed = 0;
    for (int first = 0; first < runs; first += AT_ONCE) {
        int length[AT_ONCE], better[AT_ONCE] = {}, bits = 0;
#pragma unroll
        for (int k = 0; k < AT_ONCE; k++) bits |= length[k] = first + k < runs ? lengths[first + k] : 0;
        for (int step = bits ? 1 << (31 - __clz(bits)) : 0; step; step /= 2) {
            Key others[AT_ONCE];
#pragma unroll
            for (int k = 0; k < AT_ONCE; k++)
                others[k] = better[k] + step <= length[k] ? keys[(first + k) * RUN + better[k] + step - 1] : 0;
#pragma unroll
            for (int k = 0; k < AT_ONCE; k++) better[k] += others[k] > key ? step : 0;
        }
#pragma unroll
        for (int k = 0; k < AT_ONCE; k++) rank += better[k], passed += length[k];
    }
    if (passes && rank < job.room) put(job, ~(unsigned)key, rank);
    if (at == 0) job.tallies[blockIdx.x] = Tally{passed, 0};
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

__device__ inline bool overlap(const Job& job, long long better, long long worse) {
    const Box a = job.extents[better], b = job.extents[worse];
    if (better == worse || job.groups[better] != job.groups[worse]) return false;
    if (!job.is_rotated) return boxes_overlap(a, b, job.limit);
    const bool is_near = a.x1 < b.x2 && b.x1 < a.x2 && a.y1 < b.y2 && b.y1 < a.y2;
    return is_near && gaussians_overlap(job.gaussians[better], job.gaussians[worse], job.limit);
}

constexpr int HELD = 4, MOST_LISTED = HELD * LANES;
// A box that is kept drops its rivals among so many later ranks itself, which halves the waits in a chain.
constexpr int AHEAD = 256;

// One warp's list of ranks: first those that overlap its candidate, and then those that may.
struct Rivals {
    int* ranks;
    int certain, count;
};

__device__ inline void keep_overlapping(const Job& job, int rank, Rivals& rivals) {
    const long long start = scratch_start(job);
    int others[HELD];
    __syncwarp();
#pragma unroll
    for (int k = 0; k < HELD; k++) {
        const int at = rivals.certain + k * LANES + lane();
        others[k] = at < rivals.count && overlap(job, start + rivals.ranks[at], start + rank) ? rivals.ranks[at] : -1;
    }
    __syncwarp();
#pragma unroll
    for (int k = 0; k < HELD; k++) {
        const unsigned found = __ballot_sync(ALL, others[k] >= 0);
        if (others[k] >= 0) rivals.ranks[rivals.certain + lanes_before(found)] = others[k];
        rivals.certain += __popc(found);
    }
    rivals.count = rivals.certain;
    __syncwarp();
}

// Waits until a better rival is kept, or all of them are dropped.
__device__ inline bool loses_to_any(const Job& job, int rank, const Rivals& rivals) {
    if (!rivals.count) return false;
    if (job.is_rotated) return true;  // by Ultralytics' rule, whatever becomes of the rival
    const volatile unsigned char* states = job.states + scratch_start(job);
    int better[HELD];  // -1 for none
#pragma unroll
    for (int k = 0; k < HELD; k++) {
        const int at = k * LANES + lane();
        better[k] = at < rivals.count && rivals.ranks[at] < rank ? rivals.ranks[at] : -1;
    }
    while (true) {
        int seen[HELD];
        bool is_kept = false, is_open = false;
#pragma unroll
        for (int k = 0; k < HELD; k++) seen[k] = better[k] >= 0 ? states[better[k]] : DROPPED;
#pragma unroll
        for (int k = 0; k < HELD; k++) {
            is_kept |= seen[k] == KEPT;
            is_open |= seen[k] == OPEN;
            if (seen[k] == DROPPED) better[k] = -1;
        }
        if (__any_sync(ALL, is_kept)) return true;
        if (!__any_sync(ALL, is_open)) return false;
        __nanosleep(200);  // or thousands of warps that ask at once would slow every answer
    }
}

// A whole warp looks through the other candidates' sketches for its rivals. It waits only once it has them
// all, unless they fill the list, since whatever it does after a wait holds up those that wait for it.
__device__ inline bool loses(const Job& job, int rank, int end, Rivals& rivals) {
    constexpr int LOADS = 4, EACH_LOAD = 4 * LANES;
    const uint4* __restrict__ sketches = (const uint4*)(job.sketches + scratch_start(job));
    // To pass the IoU, another box must reach at least that share of the way into this one, from every side.
    const Box own = job.extents[scratch_start(job) + rank];
    const float share = job.is_rotated ? 0 : 0.99f * (float)job.limit;
    const float x = share * (own.x2 - own.x1), y = share * (own.y2 - own.y1);
    const unsigned core = sketch(job, Box{own.x2 - x, own.y2 - y, own.x1 + x, own.y1 + y});
    for (int first = 0; first < end; first += LOADS * EACH_LOAD) {
        unsigned hits = 0;
#pragma unroll
        for (int k = 0; k < LOADS; k++) {
            const uint4 four = sketches[first / 4 + k * LANES + lane()];
            if (covers(four.x, core)) hits |= 1 << 4 * k;
            if (covers(four.y, core)) hits |= 2 << 4 * k;
            if (covers(four.z, core)) hits |= 4 << 4 * k;
            if (covers(four.w, core)) hits |= 8 << 4 * k;
        }
        while (true) {
            const int bit = __ffs(hits) - 1, other = first + (bit >> 2) * EACH_LOAD + 4 * lane() + (bit & 3);
            const bool is_near = hits && other < end;
            const unsigned found = __ballot_sync(ALL, is_near);
            if (!found) break;
            if (is_near) rivals.ranks[rivals.count + lanes_before(found)] = other;
            rivals.count += __popc(found);
            hits &= hits - 1;
            if (rivals.count <= MOST_LISTED - LANES) continue;
            keep_overlapping(job, rank, rivals);
            if (rivals.count <= MOST_LISTED - LANES) continue;
            if (loses_to_any(job, rank, rivals)) return true;
            rivals.certain = rivals.count = 0;
        }
    }
    if (rivals.count > rivals.certain) keep_overlapping(job, rank, rivals);
    return loses_to_any(job, rank, rivals);
}

__device__ inline void settle(const Job& job, int rank, int count, int* listed) {
    volatile unsigned char* states = job.states + scratch_start(job);
    Rivals rivals{listed, 0, 0};
    const bool is_dropped = loses(job, rank, job.is_rotated ? rank : min(rank + AHEAD, count), rivals);
    if (lane() == 0) states[rank] = is_dropped ? DROPPED : KEPT;
    for (int at = lane(); at < rivals.count && !is_dropped; at += LANES)
        if (listed[at] > rank) states[listed[at]] = DROPPED;
}

// Greedy NMS with every candidate at once: each waits only for the better ones that overlap it.
// A block takes the next ranks by a ticket as it starts, so whatever a warp waits for has started too.
extern "C" __global__ void __launch_bounds__(THREADS) suppress(const Job job) {
    constexpr int WARPS = THREADS / LANES;
    __shared__ int ticket, listed[WARPS][MOST_LISTED];
    const int count = sorted_count(job);
    if (blockIdx.y * WARPS >= count) return;
    if (threadIdx.x == 0) ticket = atomicAdd(&job.tallies[blockIdx.x].tickets, 1);
    __syncthreads();
    const int rank = ticket * WARPS + warp();
    if (rank < count) settle(job, rank, count, listed[warp()]);
}

// As to_images in images/fitting.py.
__device__ inline Box in_image(Box box, Order order) {
    if (!order.scale_x) return box;
    const auto clipped = [](float value, float limit) { return value < 0 ? 0 : value > limit ? limit : value; };
    const auto x = [&](float value) { return clipped((value - order.left) / order.scale_x, order.width); };
    const auto y = [&](float value) { return clipped((value - order.top) / order.scale_y, order.height); };
    return {x(box.x1), y(box.y1), x(box.x2), y(box.y2)};
}

// Only the kept rows cross the bus.
extern "C" __global__ void __launch_bounds__(THREADS) emit(const Job job) {
    constexpr int WARPS = THREADS / LANES;
    __shared__ int earlier[WARPS], own[WARPS], rows[THREADS];
    const Results& results = job.results;
    const int count = sorted_count(job), first = blockIdx.y * THREADS, rank = first + threadIdx.x;
    if (first && first >= count) return;
    const long long base = blockIdx.x * job.room;
    const unsigned char* states = job.states + scratch_start(job);
    const bool is_kept = rank < count && states[rank] == KEPT;
    const int row = rank < count ? job.origins[scratch_start(job) + rank] : 0;
    int kept_earlier = 0;
#pragma unroll 8
    for (int four = threadIdx.x; four < first / 4; four += THREADS)
        kept_earlier += __popc(((const unsigned*)states)[four] & KEPT * 0x01010101u);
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
        const Box box = in_image(box_of(job, row), job.orders[blockIdx.x]);
        const float score = score_of(job, row);
        const int label = label_of(job, row);
        results.boxes[base + start + place] = box;
        results.scores[base + start + place] = score;
        results.labels[base + start + place] = label;
        rows[place] = row;
    }
    if (threadIdx.x == 0 && first + THREADS >= count) {
        results.counts[blockIdx.x] = start + total;
        results.passed[blockIdx.x] = job.tallies[blockIdx.x].passed;
    }
    __syncthreads();
    const int width = job.width;
    const float* __restrict__ further = job.further;
    float* __restrict__ target = results.further + (base + start) * width;
#pragma unroll 4
    for (int at = threadIdx.x; at < total * width; at += THREADS)
        target[at] = further[in_batch(job, rows[at / width]) * width + at % width];
}
