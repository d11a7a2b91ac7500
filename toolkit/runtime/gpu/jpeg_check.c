// Whether a JPEG file is one that the GPU may decode. Given too few or too many bits, the GPU's engine
// reports success and leaves an earlier image's pixels in place. So this counts the blocks in the scan.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { FAST = 11, END_OF_BLOCK = 64, SLACK = 1024 };  // a block takes under SLACK bytes

typedef struct {
    int32_t width, height, has_metadata;  // jpeg.py reads these three
    int32_t components, interval, across[3], down[3];
    const uint8_t *tables[2][4], *chosen[3][2], *scan;
} Header;

static int word(const uint8_t* at) { return at[0] << 8 | at[1]; }

static int read_tables(const uint8_t* at, const uint8_t* end, Header* header) {
    while (end - at >= 17 && !(at[0] & ~0x13)) {
        header->tables[at[0] >> 4][at[0] & 3] = at + 1;
        int symbols = 0;
        for (int length = 1; length <= 16; length++) symbols += at[length];
        if (symbols > end - at - 17) return 0;
        at += 17 + symbols;
    }
    return at == end;
}

// Only baseline grey or YCbCr in one scan. Decoders differ on the rest.
static int read_header(const uint8_t* at, const uint8_t* end, Header* header) {
    memset(header, 0, sizeof *header);
    const uint8_t* frame = NULL;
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
        } else if (marker == 0xDD && size == 2) {
            header->interval = word(body);
        } else if (marker == 0xDA) {
            const int count = header->components;
            if (!frame || size != 4 + 2 * count || body[0] != count || word(body + size - 3) != 63) return 0;
            for (int c = 0; c < count; c++) {
                const int sampling = count == 1 ? 0x11 : frame[3 * c + 1], pick = body[2 + 2 * c];
                if (body[1 + 2 * c] != frame[3 * c] || pick & ~0x33) return 0;
                if (sampling != 0x11 && (c || (sampling != 0x21 && sampling != 0x22))) return 0;
                header->across[c] = sampling >> 4, header->down[c] = sampling & 15;
                if (!(header->chosen[c][0] = header->tables[0][pick >> 4])) return 0;
                if (!(header->chosen[c][1] = header->tables[1][pick & 3])) return 0;
            }
            header->scan = body + size;
            return header->width && header->height;
        } else if (marker == 0xE1) {
            header->has_metadata = 1;
        } else if (marker == 0xEE) {  // Adobe's, which may say that the colours are RGB
            if (size >= 12 && body[11] != 1) return 0;
        } else if (marker != 0xDB && marker != 0xFE && (marker & 0xF0) != 0xE0) {
            return 0;
        }
    }
    return 0;
}

// Returns 0 for a file that is not for the GPU. Else `facts` gets the first three numbers of its Header.
int jpeg_header(const uint8_t* file, size_t size, int32_t* facts) {
    Header header;
    if (!read_header(file, file + size, &header)) return 0;
    memcpy(facts, &header, 3 * sizeof *facts);
    return 1;
}

// How far one or more symbols move: in the scan, and in the block's 64 coefficients.
typedef struct {
    uint8_t bits, places;
} Step;

typedef struct {
    Step one[1 << FAST], several[1 << FAST];  // by the next FAST bits; no bits where the code is longer
    const uint8_t* counts;
    int is_ac;
} Table;

static Step step_of(int length, int symbol, int is_ac) {
    const int extra = symbol & 15, run = symbol >> 4;
    return (Step){length + extra, !is_ac ? 1 : extra || run == 15 ? run + 1 : END_OF_BLOCK};
}

static int fill(Table* table, const uint8_t* counts, int is_ac) {
    uint8_t lengths[1 << FAST];
    memset(table, 0, sizeof *table);
    table->counts = counts, table->is_ac = is_ac;
    const uint8_t* symbol = counts + 16;
    int at = 0;
    for (int length = 1; length <= FAST; length++)
        for (int i = 0; i < counts[length - 1]; i++, symbol++) {
            const int end = at + (1 << (FAST - length));
            if (end > 1 << FAST) return 0;
            const Step step = step_of(length, *symbol, is_ac);
            for (; at < end; at++) table->one[at] = step, lengths[at] = length;
        }
    for (int index = 0; is_ac && index < at; index++) {
        Step sum = table->one[index];
        while (sum.bits < FAST && sum.places < 32) {
            const int next = index << sum.bits & ((1 << FAST) - 1);
            if (next >= at || sum.bits + lengths[next] > FAST) break;
            sum.bits += table->one[next].bits, sum.places += table->one[next].places;
        }
        table->several[index] = sum;
    }
    return 1;
}

static Step one_symbol(const Table* table, uint64_t next) {
    if (table->one[next >> (64 - FAST)].bits) return table->one[next >> (64 - FAST)];
    const uint8_t* symbols = table->counts + 16;
    for (uint32_t length = 1, first = 0; length <= 16; length++) {
        const uint32_t code = next >> (64 - length), count = table->counts[length - 1];
        if (code - first < count) return step_of(length, symbols[code - first], table->is_ac);
        symbols += count, first = (first + count) * 2;
    }
    return (Step){0, 0};
}

static inline uint64_t peek(const uint8_t* scan, size_t bit) {
    uint64_t bytes;
    memcpy(&bytes, scan + bit / 8, 8);
    return __builtin_bswap64(bytes) << bit % 8;
}

// The bit after the block that starts at `bit`, or SIZE_MAX if there is no such block.
static inline size_t skip_block(const uint8_t* scan, size_t bit, const Table* dc, const Table* ac) {
    uint64_t next = peek(scan, bit);
    Step step = one_symbol(dc, next);
    for (unsigned place = 1; step.bits;) {
        // A step takes at most 31 of the 57 bits held, so the next lookup need not wait for this load.
        const unsigned index = next << step.bits >> (64 - FAST);
        bit += step.bits;
        if (place >= 64) return bit;
        next = peek(scan, bit);
        step = ac->several[index];
        if (!step.bits || place + step.places % END_OF_BLOCK > 63) {
            step = one_symbol(ac, next);
            if (step.places != END_OF_BLOCK && place + step.places > 64) break;
        }
        place += step.places;
    }
    return SIZE_MAX;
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

static int walk(const Header* header, const uint8_t* end, uint8_t* scan) {
    Table tables[3][2];
    const Table* blocks[6];
    int count = 0;
    for (int c = 0; c < header->components; c++) {
        const int same = c == 2 && !memcmp(header->chosen[1], header->chosen[2], sizeof header->chosen[2]);
        for (int is_ac = 0; is_ac < 2 && !same; is_ac++)
            if (!fill(&tables[c][is_ac], header->chosen[c][is_ac], is_ac)) return 0;
        for (int i = 0; i < header->across[c] * header->down[c]; i++) blocks[count++] = tables[c - same];
    }
    const int wide = 8 * header->across[0], high = 8 * header->down[0];
    int left = ((header->width + wide - 1) / wide) * ((header->height + high - 1) / high);
    const uint8_t* at = header->scan;
    for (int restart = 0; left; restart++, at++) {
        size_t size, bit = 0;
        if (!(at = unstuff(at, end, scan, &size))) return 0;
        memset(scan + size, 0, SLACK);
        for (int done = 0; left && (!header->interval || done < header->interval); done++, left--)
            for (int i = 0; i < count; i++)
                if ((bit = skip_block(scan, bit, blocks[i], blocks[i] + 1)) > 8 * size) return 0;
        if (8 * size - bit >= 8 || *at != (left ? 0xD0 + restart % 8 : 0xD9)) return 0;
    }
    return 1;
}

// Sets `whole` for each file whose scan holds exactly its blocks.
void jpeg_check(size_t count, const uint8_t* const* files, const size_t* sizes, uint8_t* whole) {
    for (size_t i = 0; i < count; i++) {
        Header header;
        const uint8_t* end = files[i] + sizes[i];
        uint8_t* scan = malloc(sizes[i] + SLACK);
        whole[i] = scan && read_header(files[i], end, &header) && walk(&header, end, scan);
        free(scan);
    }
}
