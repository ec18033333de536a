// Masks of one bit per element. Each warp takes one stretch.
#include "element.cuh"

struct MaskJob {
    const Element* x;  // `count` elements, or null
    Element* out;      // `count` elements, or null; may be x
    u32* words;        // one bit for each of `start + count` elements at least
    i64 start, count;
    float scale, leak;
};

KERNEL pack_mask(const MaskJob job) {
    constexpr int SHARERS = 32 / WIDTH;  // lanes that fill one word
    Vector vectors[VECTORS];
    load_stretch(job.x, warp_in_grid(), job.count, vectors);
#pragma unroll
    for (int number = 0; number < VECTORS; ++number) {
        u32 word = 0;
#pragma unroll
        for (int item = 0; item < WIDTH; ++item) word |= (u32)(to_float(vectors[number].get(item)) > 0) << item;
        word <<= lane() % SHARERS * WIDTH;
#pragma unroll
        for (int distance = 1; distance < SHARERS; distance *= 2) word |= __shfl_xor_sync(ALL, word, distance);
        i64 first = vector_start(warp_in_grid(), number);
        if (lane() % SHARERS == 0 && first < job.count) job.words[first / 32] = word;
    }
}

// Writes value(number, item, whether the mask is set).
template <class Value>
DEVICE void write_masked(const MaskJob& job, Value value) {
    u32 masks[VECTORS];
    u64 last = job.start + job.count - 1;
#pragma unroll
    for (int number = 0; number < VECTORS; ++number) {
        u64 bit = job.start + vector_start(warp_in_grid(), number);  // a slice may begin inside a word
        u32 low = job.words[min(bit, last) / 32], high = job.words[min(bit + WIDTH - 1, last) / 32];
        masks[number] = __funnelshift_r(low, high, (u32)bit);
    }
#pragma unroll
    for (int number = 0; number < VECTORS; ++number) {
        Vector vector = {};
#pragma unroll
        for (int item = 0; item < WIDTH; ++item) vector.put(item, value(number, item, masks[number] >> item & 1));
        store_vector(job.out, vector_start(warp_in_grid(), number), job.count, vector);
    }
}

#if ELEMENT == BOOL
KERNEL unpack_mask(const MaskJob job) {
    write_masked(job, [](int, int, bool is_set) { return (u32)is_set; });
}
#else
KERNEL apply_mask(const MaskJob job) {
    Vector vectors[VECTORS];
    load_stretch(job.x, warp_in_grid(), job.count, vectors);
    write_masked(job, [&](int number, int item, bool is_set) {
        float x = to_float(vectors[number].get(item));
        return is_set || job.leak != 0 ? from_float(x * (is_set ? job.scale : job.leak)) : 0u;
    });
}
#endif
