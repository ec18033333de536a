// Integer types, and the ways in which a warp's 32 lanes work together.
// Warps never talk to each other, and every lane must reach every call that takes ALL.
// Names in capitals that no file here defines come from compiler.py.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define DEVICE __device__ __forceinline__
#define KERNEL extern "C" __global__ void __launch_bounds__(32 * WARPS)

constexpr u32 ALL = 0xffffffffu;

DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int warp_in_group() { return threadIdx.x / 32; }
DEVICE i64 warp_in_grid() { return (i64)blockIdx.x * WARPS + warp_in_group(); }

DEVICE int bit_length(u32 value) { return 32 - __clz(value); }

// The lowest `count` bits, for a count from 0 up.
DEVICE u32 low_bits(int count) { return __funnelshift_lc(ALL, 0, count); }

// How many lanes before this one are set in a vote.
DEVICE int rank_in(u32 vote) { return __popc(vote & low_bits(lane())); }

DEVICE int warp_min(int value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_min_sync(ALL, value);
#else
#pragma unroll
    for (int distance = 16; distance; distance /= 2) value = min(value, __shfl_xor_sync(ALL, value, distance));
    return value;
#endif
}

DEVICE int warp_max(int value) { return ~warp_min(~value); }

struct Sum {
    int before;  // over the lanes before this one
    int total;
};

DEVICE Sum warp_sum(int value) {
    int running = value;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        int earlier = __shfl_up_sync(ALL, running, distance);
        if (lane() >= distance) running += earlier;
    }
    return {running - value, __shfl_sync(ALL, running, 31)};
}

// Stores one value per lane as `count` bit planes, each a vote.
DEVICE void write_lane_planes(u32* planes, int count, u32 value) {
    u32 mine = 0;
#pragma unroll 1
    for (int plane = 0; plane < count; ++plane) {
        u32 vote = __ballot_sync(ALL, value >> plane & 1);
        if (plane == lane()) mine = vote;
    }
    if (lane() < count) planes[lane()] = mine;
}

// Item `item` of `count` bit planes.
DEVICE u32 read_lane_planes(const u32* planes, int count, int item) {
    u32 value = 0;
#pragma unroll 4
    for (int plane = 0; plane < count; ++plane) value |= (planes[plane] >> item & 1) << plane;
    return value;
}
