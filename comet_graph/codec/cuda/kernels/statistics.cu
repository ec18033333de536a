// The RMS, the non-zero share and the largest size of a tensor's finite values.
// Sums are taken in a fixed order, because a step size that varied between runs would change the training.
#include "element.cuh"

struct alignas(16) Tally {
    double squares;
    i64 finite, nonzero;
    float largest;

    DEVICE void add(const Tally& other) {
        squares += other.squares;
        finite += other.finite;
        nonzero += other.nonzero;
        largest = fmaxf(largest, other.largest);
    }

    DEVICE void add_other_lanes() {
#pragma unroll
        for (int distance = 16; distance; distance /= 2)
            add({__shfl_xor_sync(ALL, squares, distance), __shfl_xor_sync(ALL, finite, distance),
                 __shfl_xor_sync(ALL, nonzero, distance), __shfl_xor_sync(ALL, largest, distance)});
    }
};
static_assert(sizeof(Tally) == TALLY_BYTES, "the host allocates these");

struct StatisticsJob {
    const Element* x;
    i64 count;
    Tally* tallies;  // one for each warp
    i64 warps;
    u64* finished;  // warps; 0 before and after the launch
    float* out;     // the three numbers
};

DEVICE bool is_finite(float x) { return fabsf(x) < __uint_as_float(0x7f800000); }

// Counts the padding beyond the tensor's end as finite zeros.
DEVICE Tally tally_vectors(const Vector (&vectors)[VECTORS]) {
    float sizes[VECTORS * WIDTH], largest = 0;
    int finite = 0, nonzero = 0;
#pragma unroll
    for (int i = 0; i < VECTORS * WIDTH; ++i) {
        float x = to_float(vectors[i / WIDTH].get(i % WIDTH));
        sizes[i] = is_finite(x) ? fabsf(x) : 0.0f;
        finite += is_finite(x);
        nonzero += sizes[i] != 0;
        largest = fmaxf(largest, sizes[i]);
    }
    // Most GPUs are slow at doubles, so square in floats, scaled so that nothing overflows or vanishes.
    float scale = largest > 0x1p40f ? 0x1p-80f : largest < 0x1p-40f ? 0x1p90f : 1.0f;
    double unscale = largest > 0x1p40f ? 0x1p160 : largest < 0x1p-40f ? 0x1p-180 : 1.0;
    float squares = 0;
#pragma unroll
    for (int i = 0; i < VECTORS * WIDTH; ++i) squares += (sizes[i] * scale) * (sizes[i] * scale);
    return {squares * unscale, finite, nonzero, largest};
}

// Other multiprocessors wrote these during this launch, so they must not come from this one's cache.
DEVICE void summarise(const StatisticsJob& job) {
    Tally sum = {};
#pragma unroll 8
    for (int i = lane(); i < job.warps; i += 32) {
        const Tally& other = job.tallies[i];
        sum.add({__ldcg(&other.squares), __ldcg(&other.finite), __ldcg(&other.nonzero), __ldcg(&other.largest)});
    }
    sum.add_other_lanes();
    if (lane() > 0) return;
    i64 padding = (STRETCH - job.count % STRETCH) % STRETCH;
    double count = max(sum.finite - padding, 1ll);
    float rms = sqrt(sum.squares / count);
    job.out[0] = rms;
    job.out[1] = sum.nonzero / count;
    job.out[2] = sum.largest;
    *job.finished = 0;
}

// Whichever warp finishes last adds up the tallies of all.
KERNEL statistics(const StatisticsJob job) {
    if (warp_in_grid() >= job.warps) return;
    Tally sum = {};
#pragma unroll 1
    for (i64 stretch = warp_in_grid(); stretch * STRETCH < job.count; stretch += job.warps) {
        Vector vectors[VECTORS];
        load_stretch(job.x, stretch, job.count, vectors);
        sum.add(tally_vectors(vectors));
    }
    sum.add_other_lanes();
    bool last = false;
    if (lane() == 0) {
        job.tallies[warp_in_grid()] = sum;
        __threadfence();
        last = atomicAdd(job.finished, 1ull) == job.warps - 1;
        __threadfence();
    }
    __syncwarp();
    if (__any_sync(ALL, last)) summarise(job);
}
