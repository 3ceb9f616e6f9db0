/* The C interface of feedline.transforms.Plugin. It needs C99 or C++, and no library to link against.
 *
 *     static int invert(feedline_call *call) { ... return 0; }
 *     FEEDLINE_OPERATION(my_invert, NULL, invert, 0);
 *
 * T.Plugin("libmine.so", "my_invert") then runs it, without the GIL and on several threads at once.
 */
#ifndef FEEDLINE_PLUGIN_H
#define FEEDLINE_PLUGIN_H

#include <stddef.h>
#include <stdint.h>

#define FEEDLINE_PLUGIN_MAGIC 0x4C444546u
#define FEEDLINE_PLUGIN_VERSION 1
#define FEEDLINE_MOST_AXES 8
#define FEEDLINE_MOST_ARRAYS 8

enum feedline_dtype {
    FEEDLINE_BOOL, FEEDLINE_INT8, FEEDLINE_UINT8, FEEDLINE_INT16, FEEDLINE_UINT16, FEEDLINE_INT32,
    FEEDLINE_UINT32, FEEDLINE_INT64, FEEDLINE_UINT64, FEEDLINE_FLOAT16, FEEDLINE_FLOAT32, FEEDLINE_FLOAT64
};

enum feedline_layout { FEEDLINE_NO_LAYOUT, FEEDLINE_HWC, FEEDLINE_CHW };

/* One column. dtype, layout and shape describe one sample; data holds `count` of them, in C order. */
typedef struct feedline_array {
    void *data; /* NULL in describe. Never write to an input's. An output's begins as zeros. */
    int32_t dtype;
    int32_t layout; /* of an image with three axes */
    int64_t rank;
    int64_t shape[FEEDLINE_MOST_AXES]; /* in describe, -1 is a length that is not known yet */
} feedline_array;

typedef struct feedline_call {
    const char *user_args; /* UTF-8, and "" when there are none */
    const uint64_t *seeds; /* one for each sample, in apply, if the operation is random */
    int64_t count;         /* of samples, in apply */
    int32_t input_count;
    int32_t output_count;
    feedline_array inputs[FEEDLINE_MOST_ARRAYS];
    feedline_array outputs[FEEDLINE_MOST_ARRAYS];
    int64_t failed_sample; /* on failure, which sample is at fault (left at -1, each is tried alone)... */
    char message[256];     /* ...and why, if you care to say */
} feedline_call;

/* Both functions return 0, or a failure code of your choosing. */
typedef struct feedline_operation {
    uint32_t magic;
    uint32_t version;
    /* Refuses inputs that it cannot take, and says what the outputs will be. They begin as copies of the
     * inputs' descriptions, so this may be NULL for an operation that takes anything and changes none. */
    int (*describe)(feedline_call *call);
    /* Fills the outputs. */
    int (*apply)(feedline_call *call);
    /* 0 promises the same output for the same input, which lets it be cached. Otherwise draw from seeds. */
    int32_t random;
} feedline_operation;

#if defined(_WIN32)
#define FEEDLINE_VISIBLE __declspec(dllexport)
#else
#define FEEDLINE_VISIBLE __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
#define FEEDLINE_EXPORT extern "C" FEEDLINE_VISIBLE
#else
#define FEEDLINE_EXPORT FEEDLINE_VISIBLE
#endif

#define FEEDLINE_OPERATION(name, describe, apply, random) \
    FEEDLINE_EXPORT const feedline_operation name = {     \
        FEEDLINE_PLUGIN_MAGIC, FEEDLINE_PLUGIN_VERSION, describe, apply, random}

#endif
