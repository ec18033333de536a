// A warp decodes one chunk into its tile, with scale, offset and ReLU folded in.
// Each function returns the slots of this lane's block whose value lay above the origin.
#pragma once
#include "headers.cuh"
#include "planes.cuh"
#include "rounding.cuh"
#include "storage.cuh"
#include "unary.cuh"

struct DecodeJob {
    Storage storage;
    i64 room_words;
    Element* out;  // elements `start` to `stop`
    i64 start, stop;
    Shape shape;
    Grid grid;
    Table scale, offset;  // 1 and the grid's origin, unless `affine`
    u32 first_chunk, last_chunk;
    int coder, affine, rectify;
};

template <int SYMBOLS>
DEVICE u32 restore_block(const DecodeJob& job, u32 block, Tile& tile) {
    u32 above = 0;
    auto load = [&](u32 channel) {
        float step = job.grid.step[channel], scale = job.scale[channel];
        return Line{step * scale, step * job.grid.below * scale, job.offset[channel]};
    };
    for_each_slot(job.shape, job.grid, block, load, [&](int slot, const Line& line, float dither) {
        int symbol = tile.mine(slot);
        u32 bits = line.restore<SYMBOLS>(symbol, dither);
        tile.mine(slot) = SYMBOLS != PLAIN && job.rectify ? rectified(bits, symbol <= 0) : bits;
        above |= (u32)(symbol > 0) << slot;
    });
    return above;
}

// Restores an element that was stored as it is, and corrects its slot in `above`.
DEVICE u32 restore_element(const DecodeJob& job, u32 block, int slot, u32 bits, u32 above, Tile& tile) {
    u32 channel = job.shape.channel(job.shape.element(block, slot));
    float distance = to_float(bits) - job.grid.origin[channel];
    bool off = side_of(distance, job.grid.step[channel]) <= 0;
    if (job.affine) bits = from_float(distance * job.scale[channel] + job.offset[channel]);
    tile.mine(slot) = job.rectify ? rectified(bits, off) : bits;
    return (above & ~(1u << slot)) | (u32)!off << slot;
}

DEVICE u32 decode_raw(const DecodeJob& job, u32 chunk, const u32* in, Tile& tile) {
    u32 block = 32 * chunk + lane(), above = 0;
    int real_slots = job.shape.real_slots(block);
    const Element* stored = (const Element*)(in + 1) + warp_sum(real_slots).before;
#pragma unroll 1
    for (int slot = 0; slot < 32; ++slot)
        if (slot < real_slots) above = restore_element(job, block, slot, stored[slot], above, tile);
        else tile.mine(slot) = 0;
    return above;
}

DEVICE u32 decode_coded(const DecodeJob& job, u32 chunk, const u32* in, const Header& header, Tile& tile) {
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
    u32 above = job.grid.symbols == PLAIN    ? restore_block<PLAIN>(job, block, tile)
                : job.grid.symbols == SIGNED ? restore_block<SIGNED>(job, block, tile)
                                             : restore_block<SPLIT>(job, block, tile);

    int next = 0;  // places ascend, so a search by halves finds this block's first
#pragma unroll 1
    for (int step = 1 << bit_length(header.exceptions) >> 1; step; step /= 2)
        if (next + step <= header.exceptions && places[next + step - 1] / 32 < lane()) next += step;
#pragma unroll 1
    for (; next < header.exceptions && places[next] / 32 == lane(); ++next)
        above = restore_element(job, block, places[next] % 32, stored[next], above, tile);
    return above;
}

DEVICE u32 decode_chunk(const DecodeJob& job, u32 chunk, Tile& tile) {
    // Only lane 0 wants its word. The others draw a typical chunk into the cache, ahead of the loads that follow.
    i64 start = job.storage.room[chunk];
    const u32* in = job.storage.at(start);
    u32 word = __shfl_sync(ALL, in[max(min(4ll * lane(), job.room_words - 1 - start), 0ll)], 0);
    Header header = read_header(in, word);
    return header.exceptions == RAW ? decode_raw(job, chunk, in, tile) : decode_coded(job, chunk, in, header, tile);
}
