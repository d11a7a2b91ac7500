// Makes a list of calls for calls.py, so that Python gives up the GIL once for all of them.

#include <stddef.h>
#include <stdint.h>
#include <string.h>

// On x86-64 and Arm64, a function that takes fewer integers or narrower ones can be called as this.
typedef uint64_t Word;
typedef int (*Function)(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word);

// Each call is a function, the number of its arguments, and those. The first to fail ends the list:
// this returns its status, and leaves its function in `words[0]`.
static int in_order(Word* words, size_t count) {
    for (const Word* call = words; call < words + count; call += 2 + call[1]) {
        Word a[11] = {0};
        memcpy(a, call + 2, call[1] * sizeof *a);
        const int status = ((Function)call[0])(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]);
        if (status) {
            words[0] = call[0];
            return status;
        }
    }
    return 0;
}

// With a CUDA context, the calls are made in that.
int make_calls(Word* words, size_t count, void* context, int (*push)(void*), int (*pop)(void**)) {
    int status = context ? push(context) : 0;
    if (status) {
        words[0] = (Word)push;
        return status;
    }
    status = in_order(words, count);
    if (context) pop(&context);
    return status;
}
