// Threads that read, decode and check JPEG files, for jpeg.py. None of them needs the GIL.
//
// Each decodes one file at a time, through nvJPEG's decoupled calls, which spread files over the GPU's
// engines. Its batched call gives every batch's first file to the same engine, so small batches queue there.

#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <sys/stat.h>
#include <unistd.h>

enum { WAITING, DECODED, REFUSED, NEEDS_ROOM };
enum { SMALL_BYTES = 1 << 20, MOST_SIDE = 16384, WORTH_COLLECTING = 8 };

// jpeg.py fills each of these structs as an array of int64, up to its blank line. The rest begins as zeros.

// As jpeg_check.c writes it.
typedef struct {
    int64_t width, height, may_be_turned, components;
} Facts;

typedef struct Ticket {
    const char* content;
    int64_t size;  // 0 if the content is a path
    uint64_t target;
    int64_t room, most_pixels;
    int64_t workers;    // it begins only while fewer threads than these are busy
    int64_t is_urgent;  // its thread spins for the GPU, and it is collected at once

    int64_t outcome;
    Facts facts;
    int64_t is_awaited;  // by a thread of its own, so it is not collected
    struct Ticket* next;
} Ticket;

typedef struct {
    void *handle, *decoder, *options, *state, *bitstream, *stream, *events[2];  // one that sleeps; one that spins
    int (*parse)(void*, const char*, size_t, int, int, void*);
    int (*on_host)(void*, void*, void*, void*, void*);
    int (*transfer)(void*, void*, void*, void*, void*);
    int (*on_device)(void*, void*, void*, uint64_t*, void*);
    int (*record)(void*, void*);
    int (*wait)(void*);
    int (*read_facts)(const char*, size_t, Facts*);
    int (*is_whole)(const char*, size_t, void*, size_t);
    char *file, *scratch;  // kept, since fresh memory costs a fault for each page
    int64_t room;          // of each
} Decoder;

typedef struct {
    Ticket *first, *last;
    int count;
} List;

typedef struct {
    pthread_mutex_t lock, callers;  // the second is for the decoder that callers share
    pthread_cond_t has_work, has_finished, has_awaited;
    List awaited, waiting, finished;  // the first goes before the second
    int busy, is_stopped;
} Pool;

size_t pool_bytes(void) { return sizeof(Pool); }

static void append(List* list, Ticket* ticket) {
    if (list->count++) list->last->next = ticket;
    else list->first = ticket;
    list->last = ticket;
}

static Ticket* take_first(List* list) {
    Ticket* ticket = list->first;
    list->first = ticket->next, list->count--;
    return ticket;
}

static int begins_as_jpeg(int file) {
    uint8_t start[2];
    return pread(file, start, 2, 0) == 2 && start[0] == 0xFF && start[1] == 0xD8;
}

// Returns its size, or 0 for anything but a regular file that is worth reading.
static size_t read_path(const Decoder* decoder, const char* path) {
    struct stat facts;
    // By its path: opening a pipe and closing it again would end its writer.
    if (stat(path, &facts) || !S_ISREG(facts.st_mode) || facts.st_size > decoder->room) return 0;
    const int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return 0;
    const int is_worth_reading = facts.st_size <= SMALL_BYTES || begins_as_jpeg(file);
    const int is_read = is_worth_reading && read(file, decoder->file, facts.st_size) == facts.st_size;
    close(file);
    return is_read ? facts.st_size : 0;
}

static int decode(const Decoder* d, Ticket* ticket) {
    const size_t size = ticket->size ? (size_t)ticket->size : read_path(d, ticket->content);
    const char* content = ticket->size ? ticket->content : d->file;
    const Facts* facts = &ticket->facts;
    if (!size || !d->read_facts(content, size, &ticket->facts)) return REFUSED;
    const int64_t pixels = facts->width * facts->height;
    if (pixels > ticket->most_pixels || facts->width > MOST_SIDE || facts->height > MOST_SIDE) return REFUSED;
    if (3 * pixels > ticket->room) return NEEDS_ROOM;
    uint64_t image[8] = {ticket->target, 0, 0, 0, 3 * facts->width};  // four channels, and their pitches
    const int has_failed = d->parse(d->handle, content, size, 0, 0, d->bitstream) ||
                           d->on_host(d->handle, d->decoder, d->state, d->options, d->bitstream) ||
                           d->transfer(d->handle, d->decoder, d->state, d->bitstream, d->stream) ||
                           d->on_device(d->handle, d->decoder, d->state, image, d->stream);
    void* event = d->events[ticket->is_urgent];
    if (d->record(event, d->stream)) return REFUSED;
    const int is_whole = !has_failed && d->is_whole(content, size, d->scratch, d->room);  // while the GPU works
    return !d->wait(event) && is_whole ? DECODED : REFUSED;
}

static int can_begin(const Pool* pool) {
    return pool->awaited.count || (pool->waiting.count && pool->busy < pool->waiting.first->workers);
}

// Each thread runs this, with a decoder of its own, until pool_stop.
void pool_serve(Pool* pool, const Decoder* decoder) {
    pthread_mutex_lock(&pool->lock);
    while (!pool->is_stopped) {
        if (!can_begin(pool)) {
            pthread_cond_wait(&pool->has_work, &pool->lock);
            continue;
        }
        Ticket* ticket = take_first(pool->awaited.count ? &pool->awaited : &pool->waiting);
        pool->busy++;
        if (can_begin(pool)) pthread_cond_signal(&pool->has_work);
        pthread_mutex_unlock(&pool->lock);
        const int outcome = decode(decoder, ticket);
        pthread_mutex_lock(&pool->lock);
        pool->busy--;
        ticket->outcome = outcome;
        if (ticket->is_awaited) pthread_cond_broadcast(&pool->has_awaited);
        else append(&pool->finished, ticket);
        // Collecting takes a turn at the GIL, so a stream's files gather while more are on their way.
        const int is_last = !pool->waiting.count && !pool->busy;
        const int is_due = ticket->is_urgent || is_last || pool->finished.count >= WORTH_COLLECTING;
        if (is_due && pool->finished.count) pthread_cond_signal(&pool->has_finished);
    }
    pthread_mutex_unlock(&pool->lock);
}

void pool_stop(Pool* pool) {
    pthread_mutex_lock(&pool->lock);
    pool->is_stopped = 1;
    pthread_cond_broadcast(&pool->has_work);
    pthread_mutex_unlock(&pool->lock);
}

void pool_post(Pool* pool, Ticket* ticket) {
    pthread_mutex_lock(&pool->lock);
    ticket->outcome = WAITING;
    append(ticket->is_awaited ? &pool->awaited : &pool->waiting, ticket);
    const int wakes = can_begin(pool);
    pthread_mutex_unlock(&pool->lock);
    if (wakes) pthread_cond_signal(&pool->has_work);
}

// Waits for posted tickets to finish, and returns how many it has put in `finished`.
int pool_collect(Pool* pool, Ticket** finished, int most) {
    int count = 0;
    pthread_mutex_lock(&pool->lock);
    while (!pool->finished.count) pthread_cond_wait(&pool->has_finished, &pool->lock);
    while (pool->finished.count && count < most) finished[count++] = take_first(&pool->finished);
    pthread_mutex_unlock(&pool->lock);
    return count;
}

// Returns 0 once they have all finished. The first is decoded on this thread, unless `own` is in use.
int pool_decode(Pool* pool, const Decoder* own, Ticket** tickets, size_t count) {
    const size_t first_posted = !pthread_mutex_trylock(&pool->callers);
    for (size_t i = first_posted; i < count; i++) tickets[i]->is_awaited = 1, pool_post(pool, tickets[i]);
    if (first_posted) {
        tickets[0]->outcome = decode(own, tickets[0]);
        pthread_mutex_unlock(&pool->callers);
    }
    pthread_mutex_lock(&pool->lock);
    for (size_t i = first_posted; i < count; i++)
        while (tickets[i]->outcome == WAITING) pthread_cond_wait(&pool->has_awaited, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
    return 0;
}
