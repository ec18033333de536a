// Pooling indices, stored as their places in their windows. Each warp takes GROUPS groups of 32.
#include "warp.cuh"

// See WindowTables in window.py.
struct OffsetsJob {
    i64* indices;  // elements `start` to `start + count`
    u32* words;    // `bits` planes for each 32 elements
    const i64* corners;
    const i64* distances;
    const int* places;
    i64 start, count;
    u64 inner, pixels;
    i64 place_count, input_count;
    int bits;

    DEVICE i64 corner(u64 element) const { return corners[element / inner % pixels]; }
};

DEVICE i64 group_start(int group) { return (warp_in_grid() * GROUPS + group) * 32; }
DEVICE i64 clamp_below(i64 value, i64 limit) { return max(0ll, min(value, limit - 1)); }

KERNEL pack_offsets(const OffsetsJob job) {
    i64 indices[GROUPS];
#pragma unroll
    for (int group = 0; group < GROUPS; ++group)
        indices[group] = job.indices[min(group_start(group) + lane(), job.count - 1)];
    u32 places[GROUPS];
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
        i64 element = group_start(group) + lane();
        u32 place = job.places[clamp_below(indices[group] - job.corner(element), job.place_count)];
        places[group] = element < job.count ? place : 0;
    }
#pragma unroll
    for (int group = 0; group < GROUPS; ++group)
        if (group_start(group) < job.count)
            write_lane_planes(job.words + group_start(group) / 32 * job.bits, job.bits, places[group]);
}

KERNEL unpack_offsets(const OffsetsJob job) {
    i64 indices[GROUPS];
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
        u64 element = job.start + min(group_start(group) + lane(), job.count - 1);
        u32 place = read_lane_planes(job.words + element / 32 * job.bits, job.bits, element % 32);
        indices[group] = clamp_below(job.corner(element) + job.distances[place], job.input_count);
    }
#pragma unroll
    for (int group = 0; group < GROUPS; ++group)
        if (group_start(group) + lane() < job.count) job.indices[group_start(group) + lane()] = indices[group];
}
