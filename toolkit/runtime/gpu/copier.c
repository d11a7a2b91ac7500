// Several threads copy a batch to pinned memory, while the caller uploads what is ready. copier.py drives it.
// Only the caller touches CUDA, and no thread needs the GIL.

#define _GNU_SOURCE
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum {
    CHUNK = 128 << 10,  // small, so that a helper that wakes late holds nobody up
    FLUSH = 1 << 20,    // the driver takes microseconds a call
    MAX_CHUNKS = 4096,
    LINE = 64,
};

typedef struct {
    int64_t offset;
    const char* source;
    int64_t bytes;
} Part;

typedef int (*Upload)(uint64_t device, const void* host, size_t bytes, void* stream);
typedef int (*HostFlags)(unsigned* flags, const void* host);  // it fails for memory that is not pinned

typedef struct {
    // The count of chunks above, the next one below. In one word, a late helper cannot mix two batches.
    _Atomic uint64_t cursor;
    _Atomic uint32_t wakeups, stopped;
    // These belong to whoever holds a chunk: the batch cannot end before that chunk does.
    const Part *parts, *parts_end;
    char* staged;
    int64_t chunk;
    _Atomic char done[MAX_CHUNKS];
} Pool;

// Past the caches: the GPU is slow to fetch lines that a core holds, and nothing else reads them.
static void copy(char* target, const char* source, size_t bytes) {
#ifdef __SSE2__
    size_t at = -(uintptr_t)target % LINE;
    if (at < bytes) {
        memcpy(target, source, at);
        for (; at + LINE <= bytes; at += LINE)
            for (int i = 0; i < 4; i++)
                _mm_stream_si128((__m128i*)(target + at) + i, _mm_loadu_si128((const __m128i*)(source + at) + i));
        memcpy(target + at, source + at, bytes - at);
        _mm_sfence();
        return;
    }
#endif
    memcpy(target, source, bytes);
}

static int copy_next_chunk(Pool* pool) {
    uint64_t cursor = pool->cursor;
    do {
        if ((uint32_t)cursor >= cursor >> 32) return 0;
    } while (!atomic_compare_exchange_weak(&pool->cursor, &cursor, cursor + 1));
    const int64_t index = (uint32_t)cursor, first = index * pool->chunk, last = first + pool->chunk;
    for (const Part* part = pool->parts; part < pool->parts_end && part->offset < last; part++) {
        const int64_t start = first > part->offset ? first : part->offset;
        const int64_t end = last < part->offset + part->bytes ? last : part->offset + part->bytes;
        if (start < end) copy(pool->staged + start, part->source + (start - part->offset), end - start);
    }
    pool->done[index] = 1;
    return 1;
}

static void wake_helpers(Pool* pool) {
    pool->wakeups++;
    syscall(SYS_futex, &pool->wakeups, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

// A pool begins as this many zero bytes.
size_t pool_bytes(void) { return sizeof(Pool); }

// Returns after pool_stop. Between batches it sleeps, so an idle detector takes no CPU.
void pool_help(Pool* pool) {
    for (;;) {
        const uint32_t seen = pool->wakeups;
        if (pool->stopped) return;
        while (copy_next_chunk(pool)) {}
        syscall(SYS_futex, &pool->wakeups, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
    }
}

void pool_stop(Pool* pool) {
    pool->stopped = 1;
    wake_helpers(pool);
}

// Parts are in order of their offsets. Returns upload's first failure, and only when no thread reads them.
int pool_send(Pool* pool, const Part* parts, size_t count, char* staged, Upload upload, HostFlags host_flags,
              uint64_t device, void* stream) {
    int status = 0;
    unsigned flags;
    if (!host_flags(&flags, parts->source)) {
        for (const Part* part = parts; part < parts + count && !status; part++)
            status = upload(device + part->offset, part->source, part->bytes, stream);
        return status;
    }

    const int64_t total = parts[count - 1].offset + parts[count - 1].bytes;
    const int64_t chunk = (total / ((int64_t)CHUNK * MAX_CHUNKS) + 1) * CHUNK, chunks = (total + chunk - 1) / chunk;
    pool->parts = parts;
    pool->parts_end = parts + count;
    pool->staged = staged;
    pool->chunk = chunk;
    for (int64_t i = 0; i < chunks; i++) atomic_store_explicit(&pool->done[i], 0, memory_order_relaxed);
    pool->cursor = (uint64_t)chunks << 32;
    wake_helpers(pool);

    for (int64_t ready = 0, sent = 0; ready < chunks;) {
        if (!copy_next_chunk(pool) && !pool->done[ready]) sched_yield();
        while (ready < chunks && pool->done[ready]) ready++;
        const int64_t end = ready < chunks ? ready * chunk : total;
        if (!status && (ready == chunks || end - sent >= FLUSH)) {
            status = upload(device + sent, staged + sent, end - sent, stream);
            sent = end;
        }
    }
    return status;
}
