// From values to symbols and back, operation for operation as in reference/rounding.py.
// Equality with it depends on the compiler's options: no fused multiply-add, and subnormals kept.
#pragma once
#include "tile.cuh"

// One number, on the host or the device, or one per channel.
struct Table {
    const float* values;  // or null
    u32 stride;           // 0 or 1
    float number;         // used if there are no values

    DEVICE float operator[](u32 channel) const { return values ? values[channel * stride] : number; }
};

struct Grid {
    Table step, origin;
    int symbols;
    float below;
    int dithered;
    u32 first_key, second_key;

    // A random byte for each of the slots `slot % 8`, plus 0, 8, 16 and 24.
    DEVICE u32 noise(u32 block, int slot) const {
        u32 state = (8 * block + slot % 8) * COUNTER_FACTOR + first_key;
        state = (state ^ state >> 16) * FIRST_MIX_FACTOR;
        state = ((state ^ state >> 13) + second_key) * SECOND_MIX_FACTOR;
        return dithered ? state ^ state >> 16 : 0;
    }

    // (byte + 0.5) / 256, written into the fraction of a float because converting an integer is slow.
    DEVICE float dither(u32 noise, int byte) const {
        u32 fixed = __float_as_uint(dithered ? 1.0f + 0.5f / 256 : symbols == PLAIN ? 1.5f : 1.0f);
        return __uint_as_float(fixed | (noise >> 8 * byte & 255) << 15) - 1.0f;
    }
};

// Calls visit(slot, load(channel), dither) for each slot of a block, in any order. `load` runs as seldom as it can.
template <class Load, class Visit>
DEVICE void for_each_slot(const Shape& shape, const Grid& grid, u32 block, Load load, Visit visit) {
    i64 first = shape.element(block, 0);
    auto channel = load(shape.channel(first));
    if (!shape.blocks_mix_channels()) {
#pragma unroll 1
        for (int slot = 0; slot < 8; ++slot) {
            u32 noise = grid.noise(block, slot);
#pragma unroll
            for (int byte = 0; byte < 4; ++byte) visit(slot + 8 * byte, channel, grid.dither(noise, byte));
        }
        return;
    }
    i64 left = shape.inner - (u64)first % shape.inner;  // elements until the channel changes
#pragma unroll 1
    for (int slot = 0; slot < 32; ++slot, left -= shape.columns) {
        if (left <= 0) {
            i64 element = first + (i64)slot * shape.columns;
            channel = load(shape.channel(element));
            left = shape.inner - (u64)element % shape.inner;
        }
        visit(slot, channel, grid.dither(grid.noise(block, slot), slot / 8));
    }
}

// What decoding needs to know of a channel: a symbol becomes position * step + base.
struct Line {
    float step, wide_step, base;

    template <int SYMBOLS>
    DEVICE float step_of(int symbol) const { return SYMBOLS == SPLIT && symbol <= 0 ? wide_step : step; }

    template <int SYMBOLS>
    DEVICE u32 restore(int symbol, float dither) const {
        float centre = 0.5f - dither, position;
        if (SYMBOLS == PLAIN) {
            position = (float)symbol + centre;
        } else {
            int steps = SYMBOLS == SIGNED ? abs(symbol) - 1 : max(symbol - 1, -symbol);
            float size = (float)steps + centre;
            position = symbol > 0 ? size : SYMBOLS == SIGNED && symbol == 0 ? 0.0f : -size;
        }
        return from_float(position * step_of<SYMBOLS>(symbol) + base);
    }
};

DEVICE float side_of(float distance, float step) { return step < 0 ? -distance : distance; }

DEVICE int round_down(float position, float dither) {
    return __float2int_rd((fabsf(position) < SYMBOL_LIMIT ? position : 0.0f) + dither);
}

// What encoding needs to know of a channel.
template <int SYMBOLS>
struct Quantiser {
    Line line;
    float inverse, wide_inverse;

    DEVICE Quantiser(const Grid& grid, u32 channel) {
        float step = grid.step[channel];
        line = {step, step * grid.below, grid.origin[channel]};
        inverse = 1.0f / line.step;
        wide_inverse = 1.0f / line.wide_step;
    }

    DEVICE int quantise(float x, float dither) const {
        float distance = x - line.base;
        if (SYMBOLS == PLAIN) return round_down(distance * inverse, dither);
        float side = side_of(distance, line.step);
        bool wide = SYMBOLS == SPLIT && !(side > 0);
        int steps = round_down(fabsf(distance) * fabsf(wide ? wide_inverse : inverse), dither);
        if (SYMBOLS == SPLIT) return wide ? -steps : steps + 1;
        return side > 0 ? steps + 1 : side < 0 ? -steps - 1 : 0;
    }

    DEVICE bool keeps_promises(float x, int symbol, float dither) const {
        float decoded = to_float(line.restore<SYMBOLS>(symbol, dither));
        float error = x - decoded, bound = fabsf(line.step_of<SYMBOLS>(symbol)) * 0.5f;
        // The subtraction may have rounded down to the bound, so a tie counts only if it was exact.
        // Plain & and | keep the loop free of branches.
        bool exact = (decoded + error == x) & (x - error == decoded);
        bool near = (fabsf(error) < bound) | ((fabsf(error) == bound) & exact);
        return near & ((SYMBOLS != SIGNED) | (symbol == 0) | (decoded != 0));
    }
};

DEVICE u32 rectified(u32 bits, bool off) { return off ? 0 : to_float(bits) == 0 ? TINY : bits; }
