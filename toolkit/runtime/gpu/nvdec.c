// The driver's video parser and decoder, for nvdec.py. The parser calls back for each picture, so in C
// several packets become RGB frames in one call, with no turn at the GIL.

#include <pthread.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

// The driver's structs, as the Video Codec SDK lays them out. Fields that wtk leaves at zero are `unused`.

typedef struct {
    uint32_t codec, rate[2];
    uint8_t is_progressive, further_luma_bits, further_chroma_bits, least_surfaces;
    uint32_t coded_width, coded_height;
    int32_t left, top, right, bottom, chroma;
} Format;

typedef struct {
    uint64_t coded_width, coded_height, surfaces;
    int32_t codec, chroma;
    uint64_t flags, unused1[2], most_width, most_height, unused2;
    int16_t left, top, right, bottom;
    int32_t output_format, deinterlacing;
    uint64_t width, height, output_surfaces, unused3[7];
} DecoderOptions;

typedef struct {
    int32_t surface, is_progressive, is_top_first, repeats;
    int64_t number;
} Picture;

typedef struct {
    int32_t is_progressive, second_field, is_top_first, is_unpaired;
    uint64_t unused1[5];
    void* stream;
    uint64_t unused2[25];
} MapOptions;

typedef struct {
    uint64_t flags, size;
    const uint8_t* content;
    int64_t number;
} Packet;

typedef struct Video Video;

typedef struct {
    uint32_t codec, surfaces, unused1[2], delay, unused2[5];
    Video* video;
    int (*on_format)(Video*, const Format*);
    int (*on_parsed)(Video*, void*);
    int (*on_due)(Video*, const Picture*);
    void* unused3[8];
} ParserOptions;

enum { CHROMA_420 = 1, PREFER_NVDEC = 4, ADAPTIVE = 2, OUT_OF_MEMORY = 2, NOT_SUPPORTED = 801 };
enum { BLOCK_WIDTH = 32, BLOCK_HEIGHT = 8 };

// As in nv12.cu.
typedef struct {
    uint64_t luma, chroma, rgb;
    int64_t pitch, width, height, shown_width, colours[6];
} Job;

// The memory for one frame, or 0, and the number of the packet that it came from.
typedef struct {
    uint64_t address;
    int64_t number;
} Target;

struct Video {
    // nvdec.py fills these as an array of int64. The rest begins as zeros.
    int (*create_parser)(void**, ParserOptions*);
    int (*parse)(void*, Packet*);
    int (*destroy_parser)(void*);
    int (*create_decoder)(void**, DecoderOptions*);
    int (*decode)(void*, void*);
    int (*map)(void*, int, uint64_t*, uint32_t*, MapOptions*);
    int (*unmap)(void*, uint64_t);
    int (*destroy_decoder)(void*);
    int (*launch)(void*, int, int, int, int, int, int, int, void*, void**, void**);
    void (*allocate)(uint64_t*); // for a frame beyond those that were expected. It takes the GIL.
    void *kernel, *stream;
    int64_t codec, delay;
    Job job;

    void *parser, *decoder;
    DecoderOptions options;
    Target *next, *end;
    int failure;
};

size_t video_bytes(void) { return sizeof(Video); }

// The parser's callbacks return 0 to stop it.
static int went_well(Video* video, int status) {
    if (status && !video->failure) video->failure = status;
    return !video->failure;
}

// Decoders that are made at once share the driver, and all begin only when the last is made.
static int create_in_turn(Video* video, DecoderOptions options) {
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&turn);
    const int status = video->create_decoder(&video->decoder, &options);
    pthread_mutex_unlock(&turn);
    return status;
}

// Returns how many surfaces the parser may use.
static int on_format(Video* video, const Format* format) {
    const DecoderOptions options = {
        .coded_width = format->coded_width, .most_width = format->coded_width,
        .coded_height = format->coded_height, .most_height = format->coded_height,
        .left = format->left, .top = format->top, .right = format->right, .bottom = format->bottom,
        .width = format->right - format->left, .height = format->bottom - format->top,
        .surfaces = format->least_surfaces + video->delay, .output_surfaces = 2,
        .codec = format->codec, .chroma = format->chroma, .flags = PREFER_NVDEC,
        .deinterlacing = format->is_progressive ? 0 : ADAPTIVE,
    };
    const int is_plain = format->chroma == CHROMA_420 && !format->further_luma_bits;
    if (!is_plain || (int64_t)options.width != video->job.width || (int64_t)options.height != video->job.height)
        return went_well(video, NOT_SUPPORTED);
    if (video->decoder && !memcmp(&options, &video->options, sizeof options)) return options.surfaces;
    if (video->decoder) video->destroy_decoder(video->decoder);
    video->decoder = NULL;
    video->options = options;
    return went_well(video, create_in_turn(video, options)) ? options.surfaces : 0;
}

static int on_parsed(Video* video, void* picture) {
    return !video->failure && went_well(video, video->decode(video->decoder, picture));
}

static int on_due(Video* video, const Picture* picture) {
    if (!picture || video->failure) return !video->failure;
    if (video->next == video->end) return went_well(video, NOT_SUPPORTED);
    if (!video->next->address) video->allocate(&video->next->address);
    if (!video->next->address) return went_well(video, OUT_OF_MEMORY);
    MapOptions options = {
        .is_progressive = picture->is_progressive, .second_field = picture->repeats + 1,
        .is_top_first = picture->is_top_first, .is_unpaired = picture->repeats < 0, .stream = video->stream,
    };
    Job job = video->job;
    uint32_t pitch;
    if (!went_well(video, video->map(video->decoder, picture->surface, &job.luma, &pitch, &options))) return 0;
    job.pitch = pitch, job.chroma = job.luma + pitch * job.height, job.rgb = video->next->address;
    video->next++->number = picture->number;
    void* arguments[] = {&job};
    const int across = (job.shown_width - 1) / BLOCK_WIDTH + 1, down = (job.height - 1) / BLOCK_HEIGHT + 1;
    went_well(video, video->launch(video->kernel, across, down, 1, BLOCK_WIDTH, BLOCK_HEIGHT, 1, 0, video->stream, arguments, NULL));
    // No wait: the next picture is written to that memory on the same stream, and so after the kernel.
    return went_well(video, video->unmap(video->decoder, job.luma));
}

// Queues the frames that come due on the stream, into the first `outcome[0]` targets. Its CUDA status goes into
// `outcome[1]`, so that one video's failure does not end a list of calls that has others too.
int video_decode(Video* video, Packet* packets, size_t count, Target* targets, size_t room, int64_t* outcome) {
    if (!video->parser) {
        ParserOptions options = {
            .codec = video->codec, .surfaces = 1, .delay = video->delay,
            .video = video, .on_format = on_format, .on_parsed = on_parsed, .on_due = on_due,
        };
        went_well(video, video->create_parser(&video->parser, &options));
    }
    video->next = targets, video->end = targets + room;
    for (size_t i = 0; i < count && !video->failure; i++) went_well(video, video->parse(video->parser, packets + i));
    outcome[0] = video->next - targets, outcome[1] = video->failure;
    return 0;
}

// The stream must be idle.
int video_close(Video* video) {
    if (video->parser) video->destroy_parser(video->parser);
    if (video->decoder) video->destroy_decoder(video->decoder);
    video->parser = video->decoder = NULL;
    return 0;
}
