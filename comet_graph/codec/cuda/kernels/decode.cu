// Decodes a range of elements, a chunk to a warp, with scale, offset and ReLU folded in.
#include "headers.cuh"
#include "planes.cuh"
#include "rounding.cuh"
#include "unary.cuh"

struct DecodeJob {
    const u32* buffer;
    i64 buffer_words;
    Element* out;  // elements `start` to `stop`
    i64 start, stop;
    Shape shape;
    Grid grid;
    Table scale, offset;  // 1 and the grid's origin, unless `affine`
    u32 first_chunk, last_chunk;
    int coder, affine, rectify;
};

template <int SYMBOLS>
DEVICE void restore_block(const DecodeJob& job, u32 block, Tile& tile) {
    auto load = [&](u32 channel) {
        float step = job.grid.step[channel], scale = job.scale[channel];
        return Line{step * scale, step * job.grid.below * scale, job.offset[channel]};
    };
    for_each_slot(job.shape, job.grid, block, load, [&](int slot, const Line& line, float dither) {
        int symbol = tile.mine(slot);
        u32 bits = line.restore<SYMBOLS>(symbol, dither);
        tile.mine(slot) = SYMBOLS != PLAIN && job.rectify ? rectified(bits, symbol <= 0) : bits;
    });
}

// What an element that was stored as it is decodes to.
DEVICE u32 restore_element(const DecodeJob& job, u32 block, int slot, u32 bits) {
    if (!job.affine && !job.rectify) return bits;
    u32 channel = job.shape.channel(job.shape.element(block, slot));
    float distance = to_float(bits) - job.grid.origin[channel];
    if (job.affine) bits = from_float(distance * job.scale[channel] + job.offset[channel]);
    return job.rectify ? rectified(bits, side_of(distance, job.grid.step[channel]) <= 0) : bits;
}

DEVICE void decode_raw(const DecodeJob& job, u32 chunk, const u32* in, Tile& tile) {
    u32 block = 32 * chunk + lane();
    int real_slots = job.shape.real_slots(block);
    const Element* stored = (const Element*)(in + 1) + warp_sum(real_slots).before;
#pragma unroll 1
    for (int slot = 0; slot < real_slots; ++slot) tile.mine(slot) = restore_element(job, block, slot, stored[slot]);
}

DEVICE void decode_coded(const DecodeJob& job, u32 chunk, const u32* in, const Header& header, Tile& tile) {
    Code code = read_code(in, header, job.coder);
    Sum planes = warp_sum(code.width);
    const Element* stored = (const Element*)(in + header.words() + planes.total);
    const u16* places = (const u16*)(stored + header.exceptions);

    Block values;
    read_planes(in + header.words() + planes.before, code.width, values);
    if (u32 users = __ballot_sync(ALL, code.unary)) {
        read_stream((const u8*)(places + header.exceptions), tile.cells);
        add_high_bits(tile.cells, users, code, values);
        __syncwarp();  // the tile has held the stream until here
    }
    residuals_to_symbols(values, code);
#pragma unroll
    for (int slot = 0; slot < 32; ++slot) tile.mine(slot) = values[slot];

    u32 block = 32 * chunk + lane();
    if (job.grid.symbols == PLAIN) restore_block<PLAIN>(job, block, tile);
    else if (job.grid.symbols == SIGNED) restore_block<SIGNED>(job, block, tile);
    else restore_block<SPLIT>(job, block, tile);

    __syncwarp();  // any lane may patch any block
#pragma unroll 1
    for (int i = lane(); i < header.exceptions; i += 32) {
        int owner = places[i] / 32, slot = places[i] % 32;
        tile.at(owner, slot) = restore_element(job, 32 * chunk + owner, slot, stored[i]);
    }
}

KERNEL decode(const DecodeJob job) {
    __shared__ Tile tiles[WARPS];
    if (job.first_chunk + warp_in_grid() >= job.last_chunk) return;
    Tile& tile = tiles[warp_in_group()];
    u32 chunk = job.first_chunk + warp_in_grid();

    // Only lane 0 wants its word. The others draw a typical chunk into the cache, ahead of the loads that follow.
    i64 start = job.buffer[chunk];
    u32 word = __shfl_sync(ALL, job.buffer[min(start + 4 * lane(), job.buffer_words - 1)], 0);
    const u32* in = job.buffer + start;
    Header header = read_header(in, word);
    if (header.exceptions == RAW) decode_raw(job, chunk, in, tile);
    else decode_coded(job, chunk, in, header, tile);
    store_tile(tile, job.shape, chunk, job.out, job.start, job.stop);
}
