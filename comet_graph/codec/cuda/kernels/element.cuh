// The tensor's type, which ELEMENT selects. Elements travel as bit patterns, so NaN payloads survive.
#pragma once
#include "warp.cuh"

#ifdef __CUDACC_RTC__  // NVRTC finds no cuda_fp16.h. Any other compiler must supply these three.
DEVICE float half_to_float(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE u16 float_to_half(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

#if __CUDA_ARCH__ >= 800
DEVICE u16 float_to_bfloat(float value) {
    u16 bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif
#endif

DEVICE u32 bfloat_bits(float value) {
#if __CUDA_ARCH__ >= 800
    return float_to_bfloat(value);
#else
    u32 bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

// TINY is what a rectified positive value becomes if it rounds to 0.
#if ELEMENT == FLOAT32
typedef u32 Element;
constexpr u32 TINY = 0x00800000;
DEVICE float to_float(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 from_float(float value) { return __float_as_uint(value); }

#elif ELEMENT == FLOAT16
typedef u16 Element;
constexpr u32 TINY = 0x0001;
DEVICE float to_float(u32 bits) { return half_to_float(bits); }
DEVICE u32 from_float(float value) { return float_to_half(value); }

#elif ELEMENT == BFLOAT16
typedef u16 Element;
constexpr u32 TINY = 0x0080;
DEVICE float to_float(u32 bits) { return __uint_as_float(bits << 16); }
DEVICE u32 from_float(float value) { return bfloat_bits(value); }

#elif ELEMENT == BOOL
typedef u8 Element;
DEVICE float to_float(u32 bits) { return bits ? 1.0f : 0.0f; }
#endif

// The library's exponential is approximate and fused, which no kernel of the codec may be.
DEVICE float logistic(float x) {
    float exponent = -fabsf(x) > -80.0f ? -fabsf(x) : -80.0f;
    int power = __float2int_rd(exponent * 1.44269504f + 0.5f);
    float rest = exponent - power * 0.693359375f + power * 2.12194440e-4f, series = 1;
#pragma unroll
    for (int term = 6; term; --term) series = 1 + series * rest * (1.0f / term);
    float odds = exponent > -80.0f ? series * __uint_as_float((power + 127) << 23) : 0.0f;
    return (x < 0 ? odds : 1.0f) / (1 + odds);
}

DEVICE float silu(float x) { return x * logistic(x); }

constexpr int ELEMENT_BYTES = sizeof(Element);
constexpr int WIDTH = 16 / ELEMENT_BYTES;

// The WIDTH elements of one 16-byte access. Index it only in unrolled loops, or it leaves the registers.
struct alignas(16) Vector {
    u32 words[4];

    DEVICE u32 get(int item) const { return (Element)(words[item / (WIDTH / 4)] >> shift(item)); }
    // The item must still be 0.
    DEVICE void put(int item, u32 bits) { words[item / (WIDTH / 4)] |= bits << shift(item); }
    // After a plain assignment, the compiler may split the store into four.
    DEVICE void store(Element* out) const { __stwb((uint4*)out, uint4{words[0], words[1], words[2], words[3]}); }
    DEVICE static int shift(int item) { return item % (WIDTH / 4) * 8 * ELEMENT_BYTES; }
};

DEVICE bool is_aligned(const void* pointer) { return (u64)pointer % 16 == 0; }

// Elements from `first`, a multiple of WIDTH. Those at `count` and beyond read as 0.
DEVICE Vector load_vector(const Element* x, i64 first, i64 count) {
    if (is_aligned(x) && first + WIDTH <= count) return *(const Vector*)(x + first);
    Vector vector = {};
#pragma unroll
    for (int item = 0; item < WIDTH; ++item)
        if (first + item < count) vector.put(item, x[first + item]);
    return vector;
}

DEVICE void store_vector(Element* out, i64 first, i64 count, const Vector& vector) {
    if (is_aligned(out) && first + WIDTH <= count) return vector.store(out + first);
#pragma unroll
    for (int item = 0; item < WIDTH; ++item)
        if (first + item < count) out[first + item] = vector.get(item);
}

// A stretch is VECTORS accesses by each lane of a warp. This is where one of this lane's begins.
constexpr int STRETCH = VECTORS * 32 * WIDTH;
DEVICE i64 vector_start(i64 stretch, int number) { return stretch * STRETCH + (number * 32 + lane()) * WIDTH; }

// Issues all of a lane's loads before any is used, to keep the memory system busy.
DEVICE void load_stretch(const Element* x, i64 stretch, i64 count, Vector (&vectors)[VECTORS]) {
    if (is_aligned(x) && (stretch + 1) * STRETCH <= count) {
#pragma unroll
        for (int number = 0; number < VECTORS; ++number)
            vectors[number] = *(const Vector*)(x + vector_start(stretch, number));
        return;
    }
#pragma unroll
    for (int number = 0; number < VECTORS; ++number)
        vectors[number] = load_vector(x, vector_start(stretch, number), count);
}
