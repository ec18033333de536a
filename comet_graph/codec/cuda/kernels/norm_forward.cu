// A norm, its addition and its activation, with or without the code of its input. A chunk to a warp.
#include "encoder.cuh"
#include "norm.cuh"

struct NormaliseJob {
    EncodeJob code;  // `normalise` reads only its x, shape and chunks
    NormTable table;
    const Element* addend;  // or null
    Element* out;           // may be x or the addend
    float leak;
};

DEVICE void normalise_chunk(const NormaliseJob& job, u32 chunk) {
    Column column(job.code.shape, chunk);
    float mean = job.table.at(MEAN, column.channel), gain = job.table.at(GAIN, column.channel);
    float bias = job.table.at(BIAS, column.channel);
#pragma unroll 1
    for (int top = 0; top < column.slots; top += BATCH) {
        float x[BATCH], addend[BATCH];
        column.load(job.code.x, top, x);
        column.load(job.addend, top, addend);
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            float y = rounded((x[i] - mean) * gain + bias);
            if (job.addend) y = rounded(y + addend[i]);
            column.store(job.out, top + i, job.leak < 0 ? silu(y) : leaked(y, !(y < 0), job.leak));
        }
    }
}

KERNEL normalise(const NormaliseJob job) {
    if (warp_in_grid() < job.code.chunks) normalise_chunk(job, warp_in_grid());
}

// The output comes last, since it may replace the values that a chunk stores as they are. They are still in cache.
KERNEL normalise_and_encode(const NormaliseJob job) {
    __shared__ Tile tiles[WARPS];
    if (warp_in_grid() >= job.code.chunks) return;
    encode_chunk(job.code, warp_in_grid(), tiles[warp_in_group()]);
    normalise_chunk(job, warp_in_grid());
}
