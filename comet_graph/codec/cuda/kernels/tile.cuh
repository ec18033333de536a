// A warp works on one chunk, and each lane on one block. A tile in shared memory lies between that view and
// the tensor, so that global accesses are coalesced whichever way the blocks run.
#pragma once
#include "element.cuh"

// See Layout in layout.py.
struct Shape {
    i64 rows;  // of the matrix that has `columns` columns
    i64 inner;
    u32 columns;
    u32 channels;  // 1 unless something is given per channel

    DEVICE i64 element(u32 block, int slot) const {
        return ((i64)(block / columns) * 32 + slot) * columns + block % columns;
    }

    // How many of a block's slots are not padding.
    DEVICE int real_slots(u32 block) const { return (int)max(0ll, min(32ll, rows - (i64)(block / columns) * 32)); }

    DEVICE u32 channel(i64 element) const { return channels == 1 ? 0 : (u32)((u64)element / inner % channels); }

    DEVICE bool blocks_mix_channels() const {
        return channels > 1 && !(inner == 1 && columns == channels) && !(columns == 1 && inner % 32 == 0);
    }
};

constexpr int PITCH = 33;  // odd, so that neither a row nor a column of the tile has bank conflicts

struct Tile {
    u32 cells[32 * PITCH];

    DEVICE u32& at(int block, int slot) { return cells[slot * PITCH + block]; }
    DEVICE u32& mine(int slot) { return at(lane(), slot); }
};

// One lane's way through a chunk in memory order, in 32 / ITEMS accesses of ITEMS elements each.
template <int ITEMS>
struct Walk {
    i64 element, element_step;
    int cell, cell_step, item_step;

    DEVICE Walk(const Shape& shape, u32 chunk) {
        int line = lane() / (32 / ITEMS), along = lane() % (32 / ITEMS) * ITEMS;
        bool flat = shape.columns == 1;  // then a block is contiguous; otherwise one slot of neighbouring blocks is
        int block = flat ? line : along, slot = flat ? along : line;
        element = shape.element(chunk * 32 + block, slot);
        element_step = (i64)ITEMS * (flat ? 32 : shape.columns);
        cell = slot * PITCH + block;
        cell_step = flat ? ITEMS : ITEMS * PITCH;
        item_step = flat ? PITCH : 1;
    }
};

// Whether 16-byte accesses can move the whole chunk. `memory` holds elements `start` to `stop`.
DEVICE bool fits_vectors(const Shape& shape, u32 chunk, const Element* memory, i64 start, i64 stop) {
    bool aligned = ((u64)memory - start * ELEMENT_BYTES) % 16 == 0;
    bool whole_vectors = shape.columns == 1 || shape.columns % WIDTH == 0;
    bool inside = shape.element(chunk * 32, 0) >= start && shape.element(chunk * 32 + 31, 31) < stop;
    return aligned && whole_vectors && inside;
}

DEVICE void load_tile(Tile& tile, const Shape& shape, u32 chunk, const Element* x) {
    i64 count = shape.rows * shape.columns;
    if (fits_vectors(shape, chunk, x, 0, count)) {
        Walk<WIDTH> walk(shape, chunk);
        Vector vectors[32 / WIDTH];
#pragma unroll
        for (int i = 0; i < 32 / WIDTH; ++i) vectors[i] = *(const Vector*)(x + walk.element + i * walk.element_step);
#pragma unroll
        for (int i = 0; i < 32 / WIDTH; ++i)
#pragma unroll
            for (int item = 0; item < WIDTH; ++item)
                tile.cells[walk.cell + i * walk.cell_step + item * walk.item_step] = vectors[i].get(item);
    } else {
        Walk<1> walk(shape, chunk);
#pragma unroll 8
        for (int i = 0; i < 32; ++i) {
            i64 element = walk.element + i * walk.element_step;
            tile.cells[walk.cell + i * walk.cell_step] = element < count ? x[element] : 0;
        }
    }
    __syncwarp();
}

// `out` holds elements `start` to `stop`. The rest of the tile is dropped.
DEVICE void store_tile(Tile& tile, const Shape& shape, u32 chunk, Element* out, i64 start, i64 stop) {
    __syncwarp();
    if (fits_vectors(shape, chunk, out, start, stop)) {
        Walk<WIDTH> walk(shape, chunk);
#pragma unroll
        for (int i = 0; i < 32 / WIDTH; ++i) {
            Vector vector = {};
#pragma unroll
            for (int item = 0; item < WIDTH; ++item)
                vector.put(item, tile.cells[walk.cell + i * walk.cell_step + item * walk.item_step]);
            vector.store(out + (walk.element + i * walk.element_step - start));
        }
    } else {
        Walk<1> walk(shape, chunk);
#pragma unroll 4
        for (int i = 0; i < 32; ++i) {
            i64 element = walk.element + i * walk.element_step;
            if (element >= start && element < stop) out[element - start] = tile.cells[walk.cell + i * walk.cell_step];
        }
    }
}
