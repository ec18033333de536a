// What the fused kernels of a norm share. Channels are the layout's columns, so a lane's block has one channel,
// and the 32 lanes touch neighbouring elements in each row.
#pragma once
#include "tile.cuh"

// See Vector in vectors.py.
struct NormTable {
    float* values;
    i64 channels;

    DEVICE float& at(int vector, u32 channel) const { return values[vector * channels + channel]; }
};

// A lane loads this many rows before it stores any. The compiler can't do that for it, as outputs may be inputs.
constexpr int BATCH = 8;

struct Column {
    i64 first;
    u32 step, channel;
    int slots;

    DEVICE Column(const Shape& shape, u32 chunk) {
        u32 block = 32 * chunk + lane();
        first = shape.element(block, 0);
        step = shape.columns;
        channel = block % shape.columns;
        slots = shape.real_slots(block);
    }

    DEVICE i64 element(int slot) const { return first + (i64)slot * step; }

    // Padding reads as 0, and so does a null tensor.
    DEVICE void load(const Element* x, int top, float (&values)[BATCH]) const {
#pragma unroll
        for (int i = 0; i < BATCH; ++i) values[i] = x && top + i < slots ? to_float(x[element(top + i)]) : 0.0f;
    }

    DEVICE void store(Element* out, int slot, float value) const {
        if (slot < slots) out[element(slot)] = from_float(value);
    }
};

DEVICE float rounded(float value) { return to_float(from_float(value)); }

// A negative leak stands for SiLU.
DEVICE float through_silu(float grad, float x) {
    float gate = logistic(x);
    return rounded(grad * gate * (1 + x * (1 - gate)));
}

// Even an infinity is 0 behind a ReLU.
DEVICE float leaked(float value, bool open, float leak) {
    return open ? value : leak == 0 ? 0.0f : rounded(value * leak);
}
