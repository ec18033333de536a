// A chain of pointwise operations. PROGRAM spells it out with the three macros below. A thread takes ITEMS of a row.
#include "element.cuh"

constexpr int ITEMS = CHAIN_ITEMS;

struct ChainJob {
    i64 sizes[4];
    i64 strides[MOST_TENSORS][3];
    void* tensors[MOST_TENSORS];
    float numbers[MOST_LINKS];
};

template <int TYPE>
DEVICE u32 narrowed(float x) {
    return TYPE == FLOAT32 ? __float_as_uint(x) : TYPE == FLOAT16 ? float_to_half(x) : bfloat_bits(x);
}

template <int TYPE>
DEVICE float widened(u32 bits) {
    return TYPE == FLOAT16 ? half_to_float(bits) : __uint_as_float(TYPE == FLOAT32 ? bits : bits << 16);
}

// `count` is how many items lie inside the row.
template <int TYPE>
DEVICE void load(const void* tensor, i64 first, int count, float (&values)[ITEMS]) {
    constexpr int BYTES = TYPE == FLOAT32 ? 4 : 2;
    const u8* start = (const u8*)tensor + (TYPE == BOOL ? 0 : first * BYTES);
    if constexpr (TYPE == BOOL) {
        u32 bits = (start[first / 8] | start[(first + count - 1) / 8] << 8) >> first % 8;
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) values[item] = bits >> item & 1;
    } else if (count == ITEMS && is_aligned(start)) {
        const Vector vectors[2] = {((const Vector*)start)[0], ((const Vector*)start)[BYTES / 4]};
#pragma unroll
        for (int item = 0, at = 0; item < ITEMS; ++item, at += BYTES)
            values[item] = widened<TYPE>(vectors[at / 16].words[at / 4 % 4] >> at % 4 * 8);
    } else {
#pragma unroll
        for (int item = 0; item < ITEMS; ++item)
            values[item] = widened<TYPE>(item >= count ? 0 : BYTES == 4 ? ((u32*)start)[item] : ((u16*)start)[item]);
    }
}

template <int TYPE>
DEVICE void store(void* tensor, i64 first, int count, const float (&values)[ITEMS]) {
    constexpr int BYTES = TYPE == FLOAT32 ? 4 : 2;
    u8* start = (u8*)tensor + first * BYTES;
    bool is_whole = count == ITEMS && is_aligned(start);
    Vector vectors[2] = {};
#pragma unroll
    for (int item = 0, at = 0; item < ITEMS; ++item, at += BYTES) {
        u32 bits = narrowed<TYPE>(values[item]);
        vectors[at / 16].words[at / 4 % 4] |= bits << at % 4 * 8;
        if (is_whole || item >= count) continue;
        if (BYTES == 4) ((u32*)start)[item] = bits;
        else ((u16*)start)[item] = bits;
    }
    if (is_whole) vectors[0].store((Element*)start);
    if (is_whole && BYTES == 4) vectors[1].store((Element*)start + WIDTH);
}

// Each takes two inputs and a number. The activations use the library's functions, to round as PyTorch's do.
namespace operations {
constexpr float ROOT_HALF = 0.70710678118654752f, BELL = 0.39894228040143268f;
constexpr float TANH_SCALE = 0.79788456080286536f, TANH_CUBIC = 0.044715f;

DEVICE float add(float a, float b, float) { return a + b; }
DEVICE float sub(float a, float b, float) { return a - b; }
DEVICE float mul(float a, float b, float) { return a * b; }
DEVICE float cast(float a, float, float) { return a; }
DEVICE float scale(float a, float, float number) { return a * number; }
DEVICE float mask(float a, float is_set, float number) { return is_set != 0 ? a * number : 0.0f; }
DEVICE float silu(float x, float, float) { return x / (1 + expf(-x)); }
DEVICE float gelu(float x, float, float) { return x * 0.5f * (1 + erff(x * ROOT_HALF)); }
DEVICE float bent(float x) { return tanhf(TANH_SCALE * fmaf(TANH_CUBIC, x * x * x, x)); }
DEVICE float gelu_tanh(float x, float, float) { return 0.5f * x * (1 + bent(x)); }

DEVICE float silu_gradient(float grad, float x, float) {
    float gate = 1 / (1 + expf(-x));
    return grad * gate * fmaf(x, 1 - gate, 1);
}

DEVICE float gelu_gradient(float grad, float x, float) {
    return grad * fmaf(x, expf(-0.5f * x * x) * BELL, 0.5f * (1 + erff(x * ROOT_HALF)));
}

DEVICE float gelu_tanh_gradient(float grad, float x, float) {
    float t = bent(x), inner_slope = TANH_SCALE * fmaf(3 * TANH_CUBIC, x * x, 1);
    return grad * fmaf(0.5f * x * fmaf(-t, t, 1), inner_slope, 0.5f * (1 + t));
}
}

#define AT(tensor) \
    job.tensors[tensor], \
        block * job.strides[tensor][0] + plane * job.strides[tensor][1] + row * job.strides[tensor][2] + column, count
#define LOAD(tensor, TYPE) load<TYPE>(AT(tensor), values[tensor]);
#define STORE(tensor, TYPE, value) store<TYPE>(AT(tensor), values[value]);
#define LINK(value, TYPE, operation, link, a, b) \
    _Pragma("unroll") for (int item = 0; item < ITEMS; ++item) values[value][item] = \
        widened<TYPE>(narrowed<TYPE>(operations::operation(values[a][item], values[b][item], job.numbers[link])));

KERNEL run_chain(const ChainJob job) {
    u64 thread = warp_in_grid() * 32 + lane(), threads_in_row = (job.sizes[3] + ITEMS - 1) / ITEMS;
    u64 rows_before = thread / threads_in_row, planes_before = rows_before / job.sizes[2];
    i64 column = thread % threads_in_row * ITEMS, row = rows_before % job.sizes[2];
    i64 plane = planes_before % job.sizes[1], block = planes_before / job.sizes[1];
    if (block >= job.sizes[0]) return;
    int count = min(job.sizes[3] - column, (i64)ITEMS);
    float values[MOST_TENSORS + MOST_LINKS][ITEMS];
    PROGRAM
}
