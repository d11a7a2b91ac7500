// Runs the kernel KERNEL of the file SOURCE, a block at a time. With WAITS, each thread is a coroutine.
#include <math.h>
#include <string.h>
#include <ucontext.h>

#include <algorithm>
#include <vector>

#define __global__
#define __device__
#define __grid_constant__
#define __noinline__
#define __shared__ static
#define __align__(bytes)
#define __launch_bounds__(threads)
#define __popc __builtin_popcount
#define __clz __builtin_clz
#define __ffs __builtin_ffs
#define __nanosleep(time)
using std::max;
using std::min;
struct uint4 { unsigned x, y, z, w; };

static struct { int x, y, z; } gridDim, blockDim, blockIdx, threadIdx;
static ucontext_t scheduler, threads[1024];
static int current, running;

struct Barrier {
    int arrived, round;
    void wait(int all) {
        const int own = round;
        if (++arrived == all) arrived = 0, round++;
        while (round == own) swapcontext(&threads[current], &scheduler);
    }
};
static Barrier block, warps[32];

// Every lane's value. Two sets take turns, since a lane may give its next before another has read these.
static const int* exchanged(int value) {
    static int values[32][2][32];
    int* own = values[current / 32][warps[current / 32].round % 2];
    own[current % 32] = value;
    warps[current / 32].wait(32);
    return own;
}

static void __syncthreads() { block.wait(blockDim.x * blockDim.y); }
static void __syncwarp() { exchanged(0); }
static int __shfl_sync(unsigned, int value, int lane) { return exchanged(value)[lane]; }
static int __shfl_xor_sync(unsigned, int value, int apart) { return exchanged(value)[current % 32 ^ apart]; }
static unsigned __ballot_sync(unsigned, bool is_set) {
    const int* all = exchanged(is_set);
    unsigned bits = 0;
    for (int lane = 0; lane < 32; lane++) bits |= (unsigned)all[lane] << lane;
    return bits;
}
static bool __any_sync(unsigned lanes, bool is_set) { return __ballot_sync(lanes, is_set); }
static int atomicAdd(int* sum, int more) { return (*sum += more) - more; }
static unsigned __float_as_uint(float value) {
    unsigned bits;
    memcpy(&bits, &value, 4);
    return bits;
}

#include SOURCE

static void* argument;
static bool has_ended[1024];
template <class T> static void run(void (*kernel)(T)) { kernel(*(T*)argument); }
static void run_thread() {
    run(KERNEL);
    has_ended[current] = true;
    running--;
}

static void run_block() {
    const int count = running = blockDim.x * blockDim.y;
    static std::vector<char> stacks(WAITS * 1024 << 14);
    for (int thread = 0; thread < count; thread++) {
        has_ended[thread] = false;
        if (!WAITS) continue;
        getcontext(&threads[thread]);
        threads[thread].uc_stack = {&stacks[thread << 14], 0, 1 << 14};
        threads[thread].uc_link = &scheduler;
        makecontext(&threads[thread], run_thread, 0);
    }
    // The last thread first, so that a warp which depends on an earlier one has to wait.
    while (running)
        for (current = count - 1; current >= 0; current--) {
            if (has_ended[current]) continue;
            threadIdx = {current % blockDim.x, current / blockDim.x, 0};
            if (WAITS) swapcontext(&scheduler, &threads[current]);
            else run_thread();
        }
}

extern "C" void launch(int columns, int rows, int depth, int width, int height, void** fields) {
    gridDim = {columns, rows, depth}, blockDim = {width, height, 1}, argument = *fields;
    for (blockIdx.z = 0; blockIdx.z < depth; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < rows; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < columns; blockIdx.x++) run_block();
}
