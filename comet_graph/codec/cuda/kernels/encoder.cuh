// A warp encodes one chunk. docs/codec-format.md gives the format.
#pragma once
#include "headers.cuh"
#include "planes.cuh"
#include "rounding.cuh"
#include "storage.cuh"
#include "unary.cuh"

struct EncodeJob {
    const Element* x;  // shape.rows * shape.columns elements
    Storage storage;
    u64* cursor;  // chunks placed in the high half, their words in the low; 0 before and after the launch
    i64* report;  // pinned host memory, which receives the bytes used and, on overflow, how many lie in the room
    Shape shape;
    Grid grid;
    u32 chunks;
    int coder;
};

// Turns this lane's elements into symbols. Returns the slots that are exceptions.
template <int SYMBOLS>
DEVICE u32 quantise_block(const EncodeJob& job, u32 block, Tile& tile) {
    u32 exceptions = 0;
    auto load = [&](u32 channel) { return Quantiser<SYMBOLS>(job.grid, channel); };
    for_each_slot(job.shape, job.grid, block, load, [&](int slot, const Quantiser<SYMBOLS>& channel, float dither) {
        float x = to_float(tile.mine(slot));
        int symbol = channel.quantise(x, dither);
        if (!channel.keeps_promises(x, symbol, dither)) exceptions |= 1u << slot;
        tile.mine(slot) = symbol;
    });
    return exceptions;
}

// Takes the next `words` of the buffer. Whichever chunk comes last also ends the buffer and reports its size.
DEVICE u32* place_chunk(const EncodeJob& job, u32 chunk, int words) {
    u32 start = 0;
    if (lane() == 0) {
        u64 before = atomicAdd(job.cursor, (1ull << 32) + words);
        start = job.chunks + (u32)before;
        job.storage.room[chunk] = start;
        i64 end = (i64)start + words;
        if (start < job.storage.limit && end >= job.storage.limit) job.report[1] = 4 * end;
        if (before >> 32 == job.chunks - 1) {
            u32* slack = job.storage.at(end);
            for (int i = 0; i < SLACK / 4; ++i) slack[i] = 0;
            job.report[0] = 4 * end + SLACK;
            *job.cursor = 0;
        }
    }
    return job.storage.at(__shfl_sync(ALL, start, 0));
}

// Stores some slots of this lane's block as they are, and their places too unless `places` is null.
DEVICE void write_elements(const EncodeJob& job, u32 block, u32 slots, Element* values, u16* places) {
#pragma unroll 1
    for (; slots; slots &= slots - 1) {
        int slot = __ffs(slots) - 1;
        *values++ = job.x[job.shape.element(block, slot)];
        if (places) *places++ = 32 * lane() + slot;
    }
}

DEVICE int words_for(int bytes) { return (bytes + 3) / 4; }

DEVICE void pad_to_word(u32* chunk, int bytes) {
    if (bytes + lane() < 4 * words_for(bytes)) ((u8*)chunk)[bytes + lane()] = 0;
}

DEVICE void encode_chunk(const EncodeJob& job, u32 chunk, Tile& tile) {
    u32 block = 32 * chunk + lane();
    load_tile(tile, job.shape, chunk, job.x);
    u32 exceptions = job.grid.symbols == PLAIN    ? quantise_block<PLAIN>(job, block, tile)
                     : job.grid.symbols == SIGNED ? quantise_block<SIGNED>(job, block, tile)
                                                  : quantise_block<SPLIT>(job, block, tile);
    int real_slots = job.shape.real_slots(block);
    exceptions &= low_bits(real_slots);
#pragma unroll 1
    for (int slot = real_slots; slot < 32; ++slot) tile.mine(slot) = 0;

    Block values;
#pragma unroll
    for (int slot = 0; slot < 32; ++slot) values[slot] = tile.mine(slot);
    __syncwarp();  // from here on the tile holds the unary stream
    Code code = choose_code(values, job.coder);
    symbols_to_residuals(values, code);
    Stream stream = {tile.cells, 0, 0};
    if (__any_sync(ALL, code.unary)) stream = build_stream(tile.cells, values, code);

    Sum planes = warp_sum(code.width), listed = warp_sum(__popc(exceptions)), real = warp_sum(real_slots);
    Header header = plan_header(code.mode(job.coder), code.anchor, listed.total);
    int coded_bytes = 4 * (header.words() + planes.total) + listed.total * (ELEMENT_BYTES + 2) + stream.stored_bytes();
    int raw_bytes = 4 + real.total * ELEMENT_BYTES;
    bool raw = listed.total >= RAW || words_for(coded_bytes) > words_for(raw_bytes);

    u32* out = place_chunk(job, chunk, words_for(raw ? raw_bytes : coded_bytes));
    pad_to_word(out, raw ? raw_bytes : coded_bytes);
    if (raw) {
        if (lane() == 0) out[0] = RAW;
        write_elements(job, block, low_bits(real_slots), (Element*)(out + 1) + real.before, nullptr);
        return;
    }
    write_header(out, header, code.mode(job.coder), code.anchor);
    write_planes(out + header.words() + planes.before, code.width, values);
    Element* stored = (Element*)(out + header.words() + planes.total);
    u16* places = (u16*)(stored + listed.total);
    write_elements(job, block, exceptions, stored + listed.before, places + listed.before);
    if (stream.length) write_stream((u8*)(places + listed.total), stream);
}
