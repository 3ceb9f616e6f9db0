/* Operations for test_plugin.py. This is valid as C and as C++. */
#include <stdio.h>
#include <stdlib.h>

#include "feedline_plugin.h"

static int64_t elements(const feedline_array *array) {
    int64_t count = 1;
    for (int64_t axis = 0; axis < array->rank; axis++) count *= array->shape[axis];
    return count;
}

static int one_uint8(feedline_call *call) {
    if (call->input_count == 1 && call->inputs[0].dtype == FEEDLINE_UINT8) return 0;
    snprintf(call->message, sizeof call->message, "it takes one uint8 input");
    return 2;
}

static int add_user_args(feedline_call *call) {
    const uint8_t *in = (const uint8_t *)call->inputs[0].data;
    uint8_t *out = (uint8_t *)call->outputs[0].data;
    int amount = atoi(call->user_args);
    for (int64_t n = 0; n < call->count * elements(call->inputs); n++) out[n] = (uint8_t)(in[n] + amount);
    return 0;
}
FEEDLINE_OPERATION(add, one_uint8, add_user_args, 0);

static int describe_sum_and_seed(feedline_call *call) {
    call->output_count = 2;
    for (int n = 0; n < 2; n++) {
        call->outputs[n].dtype = FEEDLINE_UINT64;
        call->outputs[n].rank = 0;
    }
    return 0;
}

/* The sum of all its uint8 inputs, and the sample's seed. A sum of 0 fails. */
static int apply_sum_and_seed(feedline_call *call) {
    for (int64_t sample = 0; sample < call->count; sample++) {
        uint64_t *sum = (uint64_t *)call->outputs[0].data + sample;
        for (const feedline_array *in = call->inputs; in < call->inputs + call->input_count; in++)
            for (int64_t n = 0; n < elements(in); n++) *sum += ((const uint8_t *)in->data)[sample * elements(in) + n];
        ((uint64_t *)call->outputs[1].data)[sample] = call->seeds[sample];
        if (!*sum) {
            call->failed_sample = sample;
            return -7;
        }
    }
    return 0;
}
FEEDLINE_OPERATION(sum_and_seed, describe_sum_and_seed, apply_sum_and_seed, 1);

/* Calls the `int f(void)` whose address is in user_args, and gives its answer. */
static int apply_ask(feedline_call *call) {
    int (*question)(void) = (int (*)(void))(uintptr_t)strtoull(call->user_args, NULL, 10);
    *(uint8_t *)call->outputs[0].data = (uint8_t)question();
    return 0;
}
FEEDLINE_OPERATION(ask, NULL, apply_ask, 0);

/* Describes its output wrongly, in the way that user_args names. */
static int describe_wrongly(feedline_call *call) {
    switch (call->user_args[0]) {
    case 'c': call->output_count = 99; break;
    case 'd': call->outputs[0].dtype = -1; break;
    case 'r': call->outputs[0].rank = 9; break;
    default: call->outputs[0].shape[0] = -1;
    }
    return 0;
}
FEEDLINE_OPERATION(confused, describe_wrongly, add_user_args, 0);

FEEDLINE_OPERATION(idle, NULL, NULL, 0);
FEEDLINE_EXPORT const feedline_operation newer = {FEEDLINE_PLUGIN_MAGIC, 2, NULL, add_user_args, 0};
FEEDLINE_EXPORT int plain_function(void) { return 0; }
