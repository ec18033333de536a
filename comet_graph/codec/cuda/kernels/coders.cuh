// Between a block's 32 symbols and its mode, anchor and residuals. One lane does this, in registers.
#pragma once
#include "warp.cuh"

typedef int Block[32];  // index it only in unrolled loops, or it leaves the registers

DEVICE u32 zigzag(int value) { return (u32)value << 1 ^ value >> 31; }
DEVICE int unzigzag(u32 value) { return value >> 1 ^ -(value & 1); }

struct Code {
    int width;      // in bit planes
    int predictor;  // FROM_LOWEST, FROM_BLEND or FROM_PREVIOUS
    bool unary;     // whether higher bits follow in the unary stream
    int anchor;

    DEVICE int mode(int coder) const {
        if (coder == BLOCKS) return width;
        if (coder == LORENZO) return 2 * width + (predictor == FROM_PREVIOUS);
        return 4 * width + (unary ? predictor : PLANES_ONLY);
    }
};

DEVICE Code code_of(int mode, int anchor, int coder) {
    if (coder == BLOCKS) return {mode, FROM_LOWEST, false, anchor};
    if (coder == LORENZO) return {mode >> 1, mode & 1 ? FROM_PREVIOUS : FROM_LOWEST, false, anchor};
    return {mode >> 2, max(mode & 3, FROM_LOWEST), (mode & 3) != PLANES_ONLY, anchor};
}

// All three predictors as one formula, so that lanes which chose differently don't diverge.
struct Predictor {
    int weight, bias;
    u32 folded;  // 1 if residuals are zigzagged

    DEVICE Predictor(int kind, int anchor) {
        weight = kind == FROM_LOWEST ? 0 : kind == FROM_BLEND ? 1 : 2;
        bias = kind == FROM_LOWEST ? 2 * anchor : kind == FROM_BLEND ? anchor + 1 : 0;
        folded = kind != FROM_LOWEST;
    }

    DEVICE int predict(int previous) const { return (previous * weight + bias) >> 1; }

    DEVICE u32 residual(int symbol, int previous) const {
        int difference = symbol - predict(previous);
        return (u32)difference << folded ^ difference >> 31;
    }

    DEVICE int symbol(u32 residual, int previous) const {
        return predict(previous) + (int)(residual >> folded ^ -(residual & folded));
    }
};

DEVICE Code choose_lorenzo(const Block& symbols, const Code& plain) {
    u32 used = 0;
#pragma unroll
    for (int slot = 1; slot < 32; ++slot) used |= zigzag(symbols[slot] - symbols[slot - 1]);
    return bit_length(used) < plain.width ? Code{bit_length(used), FROM_PREVIOUS, false, symbols[0]} : plain;
}

DEVICE int residual_sum(const Block& symbols, int kind, int anchor) {
    Predictor predictor(kind, anchor);
    int sum = 0;
#pragma unroll
    for (int slot = 0; slot < 32; ++slot) sum += predictor.residual(symbols[slot], slot ? symbols[slot - 1] : anchor);
    return sum;
}

DEVICE Code choose_entropy(const Block& symbols, const Code& plain) {
    int sum = 0;
#pragma unroll
    for (int slot = 0; slot < 32; ++slot) sum += symbols[slot];
    int mean = (sum + 16) >> 5;

    Code rice = {0, FROM_LOWEST, true, plain.anchor};
    int least = sum - 32 * plain.anchor;
    int blended = residual_sum(symbols, FROM_BLEND, mean), stepped = residual_sum(symbols, FROM_PREVIOUS, symbols[0]);
    if (blended < least) rice = {0, FROM_BLEND, true, mean};
    least = min(least, blended);
    if (stepped < least) rice = {0, FROM_PREVIOUS, true, symbols[0]};
    least = min(least, stepped);

    rice.width = bit_length((least + 13) >> 6);
    int expected_bits = 32 * (rice.width + 1) + ((least + 13) >> rice.width) - 13;
    return expected_bits < 32 * plain.width ? rice : plain;
}

DEVICE Code choose_code(const Block& symbols, int coder) {
    int lowest = symbols[0], highest = symbols[0];
#pragma unroll
    for (int slot = 1; slot < 32; ++slot) {
        lowest = min(lowest, symbols[slot]);
        highest = max(highest, symbols[slot]);
    }
    Code plain = {bit_length(highest - lowest), FROM_LOWEST, false, lowest};
    if (coder == BLOCKS) return plain;
    return coder == LORENZO ? choose_lorenzo(symbols, plain) : choose_entropy(symbols, plain);
}

DEVICE void symbols_to_residuals(Block& values, const Code& code) {
    Predictor predictor(code.predictor, code.anchor);
#pragma unroll
    for (int slot = 31; slot >= 0; --slot)
        values[slot] = predictor.residual(values[slot], slot ? values[slot - 1] : code.anchor);
}

DEVICE void residuals_to_symbols(Block& values, const Code& code) {
    Predictor predictor(code.predictor, code.anchor);
#pragma unroll
    for (int slot = 0; slot < 32; ++slot)
        values[slot] = predictor.symbol(values[slot], slot ? values[slot - 1] : code.anchor);
}
