// The typical size, as codec/typical.py defines it. One warp does all of it, with the sample in its registers.
#include "element.cuh"

struct TypicalJob {
    const Element* x;
    i64 count;
    const float* scales;  // or null
    i64 channels, inner;
    const float* most_at;  // or null, for `most`
    float* out;            // one for each channel
    float factor, most, most_by_size;
};

constexpr int EACH = SAMPLE / 32;
constexpr u32 INFINITE = 0x7f800000;

DEVICE i64 sampled_element(u32 number, i64 span) {
    i64 first = number * span / SAMPLE, stop = (number + 1) * span / SAMPLE;
    u32 mixed = number * COUNTER_FACTOR;
    mixed = (mixed ^ mixed >> 16) * FIRST_MIX_FACTOR;
    mixed = (mixed ^ mixed >> 16) * SECOND_MIX_FACTOR;
    return first + ((mixed >> 1) * (stop - first) >> 31);
}

// How many non-zero sizes lie below `limit`. Sizes are bit patterns, which are ordered as the floats are.
DEVICE int count_below(const u32 (&sizes)[EACH], u32 limit) {
    int count = 0;
#pragma unroll
    for (int i = 0; i < EACH; ++i) count += sizes[i] - 1 < limit - 1;
    return warp_sum(count).total;
}

KERNEL typical_step(const TypicalJob job) {
    if (warp_in_grid() > 0) return;
    __shared__ u32 gathered[SAMPLE];  // so that the divisions needn't be unrolled
#pragma unroll 4
    for (int number = lane(); number < SAMPLE; number += 32) {
        i64 element = sampled_element(number, max(job.count, (i64)SAMPLE));
        float x = element < job.count ? to_float(job.x[element]) : __uint_as_float(INFINITE);
        if (job.scales) x /= job.scales[element / job.inner % job.channels];
        gathered[number] = __float_as_uint(x) & 0x7fffffff;
    }
    u32 sizes[EACH];
#pragma unroll
    for (int i = 0; i < EACH; ++i) sizes[i] = gathered[32 * i + lane()];

    int rank = max(count_below(sizes, INFINITE) - 1, 0) / 4;
    u32 quartile = 0;
#pragma unroll 1
    for (u32 bit = 1u << 30; bit; bit /= 2)
        if (count_below(sizes, quartile | bit) <= rank) quartile = min(quartile | bit, INFINITE - 1);

    u32 reach = min(__float_as_uint(__uint_as_float(quartile) * REACH), INFINITE - 1);
    double squares = 0;
    int count = 0;
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
        double size = __uint_as_float(sizes[i] <= reach ? sizes[i] : 0);
        squares += size * size;
        count += sizes[i] <= reach;
    }
#pragma unroll
    for (int distance = 16; distance; distance /= 2) squares += __shfl_xor_sync(ALL, squares, distance);
    float typical = fmaxf((float)sqrt(squares / max(warp_sum(count).total, 1)), LEAST_RMS);

    float largest = __uint_as_float(INFINITE - 1), most = job.most_at ? *job.most_at : job.most;
    for (i64 channel = lane(); channel < job.channels; channel += 32) {
        float size = fminf(job.scales ? typical * fabsf(job.scales[channel]) : typical, largest);
        job.out[channel] = fminf(fminf(size * job.factor, largest), fminf(most, job.most_by_size / size));
    }
}
