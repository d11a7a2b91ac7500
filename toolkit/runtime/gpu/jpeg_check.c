// Whether a JPEG file is one that the GPU may decode. Given too few or too many bits, the GPU's engine
// reports success and leaves an earlier image's pixels in place. So this counts the blocks in the scan.

#define _GNU_SOURCE
#include <stdint.h>
#include <string.h>

typedef struct {
    int64_t width, height, may_be_turned, components;  // the facts that others read
    int32_t interval, across[3], down[3];
    const uint8_t *tables[2][4], *chosen[3][2], *scan;
} Header;

static int word(const uint8_t* at) { return at[0] << 8 | at[1]; }

static int read_tables(const uint8_t* at, const uint8_t* end, Header* header) {
    while (end - at >= 17 && !(at[0] & ~0x13)) {
        header->tables[at[0] >> 4][at[0] & 3] = at + 1;
        int symbols = 0;
        for (int length = 1; length <= 16; length++) symbols += at[length];
        if (symbols > end - at - 17 || symbols > 256) return 0;
        int codes = 0;
        for (int length = 1; length <= 16; length++) codes += at[length] << (16 - length);
        for (int i = 0; i < symbols; i++)
            if (codes >= 1 << 16 || (at[0] < 16 && at[17 + i] > 15)) return 0;
        at += 17 + symbols;
    }
    return at == end;
}

// Returns a bit for each table that is defined, or -1.
static int read_quantizers(const uint8_t* at, const uint8_t* end) {
    int defined = 0;
    for (; end - at >= 65 && at[0] < 4; at += 65) defined |= 1 << at[0];
    return at == end ? defined : -1;
}

// False only for metadata that plainly leaves the picture upright. Pillow reads any other.
static int may_turn(const uint8_t* body, int size) {
    if (size > 7 && !memcmp(body, "http://", 7)) return memmem(body, size, "Orientation", 11) != NULL;
    if (size < 4 || memcmp(body, "Exif", 4)) return 0;
    const uint8_t* tiff = body + 6;
    if ((size -= 6) < 10) return 1;
    const int is_big = !memcmp(tiff, "MM\0*\0\0\0\10", 8);
    if (!is_big && memcmp(tiff, "II*\0\10\0\0\0", 8)) return 1;
    const char* upright = is_big ? "\1\22\0\3\0\0\0\1\0\1" : "\22\1\3\0\1\0\0\0\1\0";
    const int entries = is_big ? word(tiff + 8) : tiff[8] | tiff[9] << 8;
    if (10 + 12 * entries > size) return 1;
    for (const uint8_t* entry = tiff + 10; entry < tiff + 10 + 12 * entries; entry += 12)
        if (!memcmp(entry, upright, 2) && memcmp(entry, upright, 10)) return 1;
    return 0;
}

// Only baseline grey or YCbCr in one scan. Decoders differ on the rest.
static int read_header(const uint8_t* at, const uint8_t* end, Header* header) {
    memset(header, 0, sizeof *header);
    const uint8_t* frame = NULL;
    int quantizers = 0;
    if (end - at < 4 || word(at) != 0xFFD8) return 0;
    for (at += 2; end - at >= 4 && at[0] == 0xFF; at += 2 + word(at + 2)) {
        const int marker = at[1], size = word(at + 2) - 2;
        const uint8_t* body = at + 4;
        if (size < 0 || size > end - body) return 0;
        if (marker == 0xC0 || marker == 0xC1) {
            if (frame || size < 9 || body[0] != 8 || (body[5] != 1 && body[5] != 3) || size != 6 + 3 * body[5]) return 0;
            header->height = word(body + 1), header->width = word(body + 3), header->components = body[5];
            if (*(frame = body + 6) == 'R') return 0;
        } else if (marker == 0xC4) {
            if (!read_tables(body, body + size, header)) return 0;
        } else if (marker == 0xDB) {
            if ((quantizers |= read_quantizers(body, body + size)) < 0) return 0;
        } else if (marker == 0xDD && size == 2) {
            header->interval = word(body);
        } else if (marker == 0xDA) {
            const int count = header->components;
            if (!frame || size != 4 + 2 * count || body[0] != count || word(body + size - 3) != 63) return 0;
            for (int c = 0; c < count; c++) {
                const int sampling = count == 1 ? 0x11 : frame[3 * c + 1], pick = body[2 + 2 * c];
                if (body[1 + 2 * c] != frame[3 * c] || pick & ~0x33) return 0;
                if (frame[3 * c + 2] > 3 || !(quantizers >> frame[3 * c + 2] & 1)) return 0;
                if (c ? frame[3 * c] <= frame[3 * c - 3] : count == 1 && frame[1] != 0x11 && frame[1] != 0x22) return 0;
                if (sampling != 0x11 && (c || (sampling != 0x21 && sampling != 0x22))) return 0;
                header->across[c] = sampling >> 4, header->down[c] = sampling & 15;
                if (!(header->chosen[c][0] = header->tables[0][pick >> 4])) return 0;
                if (!(header->chosen[c][1] = header->tables[1][pick & 3])) return 0;
            }
            header->scan = body + size;
            return header->width && header->height;
        } else if (marker == 0xE1) {
            header->may_be_turned |= may_turn(body, size);
        } else if (marker == 0xEE) {  // Adobe's, which may say that the colours are RGB
            if (size >= 12 && body[11] != 1) return 0;
        } else if (marker != 0xFE && (marker & 0xF0) != 0xE0) {
            return 0;
        }
    }
    return 0;
}

// Whether the file is of a kind for the GPU. If so, `facts` gets the first four numbers of its Header.
int jpeg_facts(const uint8_t* file, size_t size, int64_t* facts) {
    Header header;
    if (!read_header(file, file + size, &header)) return 0;
    memcpy(facts, &header, 4 * sizeof *facts);
    return 1;
}

// A walk through the scan is one number: the blocks that have ended, the bit, and the state.
// The state is the block's place in its MCU times PLACES, plus the coefficient that is due.
typedef uint64_t Walk;
enum { STATE_BITS = 10, BLOCKS_SHIFT = 40, PLACES = 160, END_OF_BLOCK = 80 };
enum { FAST = 11, LONGEST_STEP = 31, MOST_SKIPPED = 8, LANES = 6, SLACK = 16, MOST_BYTES = 1 << 26 };

static inline uint32_t state_of(Walk walk) { return walk & ((1 << STATE_BITS) - 1); }
static inline Walk position_of(Walk walk) { return walk & ((1ull << BLOCKS_SHIFT) - 1); }
static inline size_t bit_of(Walk walk) { return position_of(walk) >> STATE_BITS; }

// What the next FAST bits add to a walk. 0 where the code is longer.
typedef struct {
    uint16_t steps[1 << FAST];
    const uint8_t* counts;
    int is_ac;
} Table;

typedef struct {
    // By the state after a step: what to add to start the next block if this one has ended, and the table due.
    Walk carry[6 * PLACES];
    const Table* due[6 * PLACES];
    Table dc[3], one[3], several[3], overrun;
    const uint8_t* scan;
} Rules;

static uint16_t step_of(int length, int symbol, int is_ac) {
    const int extra = symbol & 15, run = symbol >> 4;
    return (length + extra) << STATE_BITS | (!is_ac ? 1 : extra || run == 15 ? run + 1 : END_OF_BLOCK);
}

static int fill(Table* table, uint8_t* lengths, const uint8_t* counts, int is_ac) {
    memset(table, 0, sizeof *table);
    memset(lengths, FAST + 1, 1 << FAST);
    table->counts = counts, table->is_ac = is_ac;
    const uint8_t* symbol = counts + 16;
    for (int length = 1, at = 0; length <= FAST; length++)
        for (int i = 0; i < counts[length - 1]; i++, symbol++) {
            const int end = at + (1 << (FAST - length));
            if (end > 1 << FAST) return 0;
            for (; at < end; at++) table->steps[at] = step_of(length, *symbol, is_ac), lengths[at] = length;
        }
    return 1;
}

// Adds to each step the AC symbols whose codes also lie in its FAST bits.
static void lengthen(Table* table, const Table* ac, const uint8_t* lengths) {
    for (int index = 0; index < 1 << FAST && table->steps[index]; index++)
        for (uint16_t* sum = table->steps + index; bit_of(*sum) < FAST && state_of(*sum) <= MOST_SKIPPED;) {
            const int next = index << bit_of(*sum) & ((1 << FAST) - 1);
            if (bit_of(*sum) + lengths[next] > FAST) break;
            *sum += ac->steps[next];
        }
}

static int make_rules(Rules* rules, const Header* header) {
    int owners[6], count = 0;
    for (int c = 0; c < header->components; c++) {
        const int same = c == 2 && !memcmp(header->chosen[1], header->chosen[2], sizeof header->chosen[2]);
        for (int i = 0; i < header->across[c] * header->down[c]; i++) owners[count++] = c - same;
        if (same) break;
        uint8_t lengths[1 << FAST];
        if (!fill(rules->dc + c, lengths, header->chosen[c][0], 0)) return 0;
        if (!fill(rules->one + c, lengths, header->chosen[c][1], 1)) return 0;
        rules->several[c] = rules->one[c];
        lengthen(rules->dc + c, rules->one + c, lengths);
        lengthen(rules->several + c, rules->one + c, lengths);
    }
    memset(&rules->overrun, 0, sizeof rules->overrun);
    for (int state = 0; state < count * PLACES; state++) {
        const int place = state % PLACES, has_ended = place >= 64, block = (state / PLACES + has_ended) % count;
        const Table* kind = has_ended || !place ? rules->dc : place < 64 - MOST_SKIPPED ? rules->several : rules->one;
        rules->due[state] = place > 64 && place <= END_OF_BLOCK ? &rules->overrun : kind + owners[block];
        rules->carry[state] = has_ended ? (1ull << BLOCKS_SHIFT) + block * PLACES - state : 0;
    }
    return count;
}

// A code of over FAST bits. Where there is none, this notes the bit after the fault and moves on.
__attribute__((noinline, cold)) static uint16_t long_step(const Table* table, uint64_t next, Walk walk, size_t* fault) {
    const uint8_t* counts = table->counts;
    for (uint32_t length = 1, first = 0, at = 16; counts && length <= 16; length++) {
        const uint32_t code = next >> (64 - length), count = counts[length - 1];
        if (code - first < count) return step_of(length, counts[at + code - first], table->is_ac);
        at += count, first = (first + count) * 2;
    }
    *fault = bit_of(walk) + 1;
    return 1 << STATE_BITS;
}

static inline Walk carried(const Rules* rules, Walk walk) { return walk + rules->carry[state_of(walk)]; }

// At least 57 bits, which hold two steps' codes.
static inline uint64_t bits_at(const Rules* rules, Walk walk) {
    uint64_t next;
    memcpy(&next, rules->scan + bit_of(walk) / 8, 8);
    return __builtin_bswap64(next) << bit_of(walk) % 8;
}

// It uses up some of `next`, which holds the bits at the walk.
static inline Walk step_in(const Rules* rules, Walk walk, uint64_t* next, size_t* fault) {
    const Table* table = rules->due[state_of(walk)];
    uint32_t stride = table->steps[*next >> (64 - FAST)];
    if (!stride) stride = long_step(table, *next, walk, fault);
    *next <<= stride >> STATE_BITS;
    return carried(rules, walk) + stride;
}

static inline Walk step(const Rules* rules, Walk walk, size_t* fault) {
    uint64_t next = bits_at(rules, walk);
    return step_in(rules, walk, &next, fault);
}

static inline Walk two_steps(const Rules* rules, Walk walk, size_t* fault) {
    uint64_t next = bits_at(rules, walk);
    return step_in(rules, step_in(rules, walk, &next, fault), &next, fault);
}

// Walks to about bit `end`. Each step waits for the one before, so LANES walks run at once, each from its
// own share of the scan. A walk that starts in the middle of a code soon falls into step with the true one.
static Walk walk_in_lanes(const Rules* rules, size_t end, size_t* fault) {
    const size_t share = end / LANES;
    size_t faults[LANES] = {0};
    Walk lanes[LANES];
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane * share << STATE_BITS;
    for (;;) {
        size_t left = share;
        for (int lane = 0; lane < LANES; lane++)
            if ((lane + 1) * share - bit_of(lanes[lane]) < left) left = (lane + 1) * share - bit_of(lanes[lane]);
        if (left < 2 * LONGEST_STEP) break;
        for (left /= 2 * LONGEST_STEP; left; left--)
#pragma GCC unroll LANES
            for (int lane = 0; lane < LANES; lane++) lanes[lane] = two_steps(rules, lanes[lane], faults + lane);
    }
    Walk truth = 0;
    for (int lane = 0; lane < LANES; lane++) {
        size_t ignored;
        Walk again = lane * share << STATE_BITS;
        while (position_of(truth) != position_of(again) && bit_of(truth) < bit_of(lanes[lane]))
            if (position_of(truth) < position_of(again)) truth = step(rules, truth, fault);
            else again = step(rules, again, &ignored);
        if (bit_of(truth) >= bit_of(lanes[lane])) continue;
        if (faults[lane] > bit_of(truth)) *fault = faults[lane];
        truth += lanes[lane] - again;
    }
    return truth;
}

// Whether the `size` bytes hold exactly so many blocks.
static int holds(const Rules* rules, size_t size, size_t blocks) {
    size_t fault = 0;
    Walk walk = size > 1024 ? walk_in_lanes(rules, 8 * (size - 1), &fault) : 0;
    while (carried(rules, walk) >> BLOCKS_SHIFT < blocks && bit_of(walk) < 8 * size) walk = step(rules, walk, &fault);
    const int has_ended = rules->carry[state_of(walk)] && rules->due[state_of(walk)] != &rules->overrun;
    return !fault && has_ended && walk >> BLOCKS_SHIFT == blocks - 1 && (bit_of(walk) + 7) / 8 == size;
}

// Copies up to the next marker, without the zeros that follow 0xFF. Returns that marker's code, or NULL.
static const uint8_t* unstuff(const uint8_t* at, const uint8_t* end, uint8_t* scan, size_t* size) {
    for (*size = 0;;) {
        const uint8_t* found = memchr(at, 0xFF, end - at);
        if (!found || found + 1 == end) return NULL;
        memcpy(scan + *size, at, found + 1 - at);
        *size += found - at + !found[1];
        if (found[1]) return found + 1;
        at = found + 2;
    }
}

static int is_whole(const Header* header, const uint8_t* end, Rules* rules) {
    uint8_t* scan = (uint8_t*)(rules + 1);
    const int blocks = make_rules(rules, header), wide = 8 * header->across[0], high = 8 * header->down[0];
    int left = ((header->width + wide - 1) / wide) * ((header->height + high - 1) / high);
    const uint8_t* at = header->scan;
    rules->scan = scan;
    for (int restart = 0; blocks && left; restart++, at++) {
        const int units = header->interval && header->interval < left ? header->interval : left;
        size_t size;
        if (!(at = unstuff(at, end, scan, &size))) return 0;
        memset(scan + size, 0, SLACK);
        left -= units;
        if (!holds(rules, size, (size_t)units * blocks) || *at != (left ? 0xD0 + restart % 8 : 0xD9)) return 0;
    }
    return !left;
}

// Whether its scan holds exactly its blocks. `scratch` must have room for the Rules and the file.
int jpeg_is_whole(const uint8_t* file, size_t size, void* scratch, size_t room) {
    Header header;
    if (size > MOST_BYTES || sizeof(Rules) + size + SLACK > room) return 0;
    return read_header(file, file + size, &header) && is_whole(&header, file + size, scratch);
}
