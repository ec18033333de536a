// A norm's backward, straight from the code of its input. The normal values exist only in shared memory.
#include "decoder.cuh"
#include "norm.cuh"

struct SumsJob {
    DecodeJob code;
    NormTable table;
    const Element* grad;
    const Element* extra;        // or null, as are the next three
    const Element* gate_values;  // with no gate, the code's own signs serve
    const u32* gate_bits;
    Element* out;
    float* sums;  // Σ g·x̂ for each lane of the grid, and then Σ g
    u32 warps;    // such that a lane's channel is the same in every chunk that it takes
    int fresh;    // the sums hold junk
    float leak;
};

// Six thread blocks to a multiprocessor leave it 80 registers. Left to itself, the compiler aims lower and spills.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 6) norm_sums(const SumsJob job) {
    __shared__ Tile tiles[WARPS];
    if (warp_in_grid() >= job.warps) return;
    Tile& tile = tiles[warp_in_group()];
    float products = 0, total = 0;
#pragma unroll 1
    for (u32 chunk = warp_in_grid(); chunk < job.code.last_chunk; chunk += job.warps) {
        __syncwarp();  // the tile is free again
        u32 above = decode_chunk(job.code, chunk, tile);
        Column column(job.code.shape, chunk);
        float weight = job.table.at(WEIGHT, column.channel), bias = job.table.at(BIAS, column.channel);
#pragma unroll 1
        for (int top = 0; top < column.slots; top += BATCH) {
            float grad[BATCH], extra[BATCH], gate[BATCH];
            column.load(job.grad, top, grad);
            column.load(job.extra, top, extra);
            column.load(job.gate_values, top, gate);
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                int slot = top + i;
                if (slot >= column.slots) continue;
                bool open = job.gate_values ? gate[i] != 0 : above >> slot & 1;
                u64 element = column.element(slot);
                if (job.gate_bits) open = job.gate_bits[element / 32] >> element % 32 & 1;
                float g = job.extra ? rounded(grad[i] + extra[i]) : grad[i], normal = to_float(tile.mine(slot));
                g = job.leak < 0 ? through_silu(g, normal * weight + bias) : leaked(g, open, job.leak);
                products += g * normal;
                total += g;
                if (job.out) column.store(job.out, slot, g);
            }
        }
    }
    float* mine = job.sums + 32 * warp_in_grid() + lane();
    mine[0] = job.fresh ? products : mine[0] + products;
    mine[32 * job.warps] = job.fresh ? total : mine[32 * job.warps] + total;
}

struct GradientJob {
    DecodeJob code;
    NormTable table;
    const Element* grad;
    Element* out;  // may be grad
};

KERNEL norm_gradient(const GradientJob job) {
    __shared__ Tile tiles[WARPS];
    if (warp_in_grid() >= job.code.last_chunk) return;
    Tile& tile = tiles[warp_in_group()];
    decode_chunk(job.code, warp_in_grid(), tile);
    Column column(job.code.shape, warp_in_grid());
    float gain = job.table.at(GAIN, column.channel), slope = job.table.at(SLOPE, column.channel);
    float offset = job.table.at(OFFSET, column.channel);
#pragma unroll 1
    for (int top = 0; top < column.slots; top += BATCH) {
        float grad[BATCH];
        column.load(job.grad, top, grad);
#pragma unroll
        for (int i = 0; i < BATCH; ++i)
            column.store(job.out, top + i, grad[i] * gain + (to_float(tile.mine(top + i)) * slope + offset));
    }
}
