// A block's residuals as bit planes. A lane transposes its own block, eight planes at a time, so the warp turns
// out 256 planes in the instructions that a few dozen votes would take.
#pragma once
#include "coders.cuh"

// Swaps bit p of each byte of word i with bit i of the same byte of word p.
DEVICE void transpose_bytes(u32 (&words)[8]) {
#pragma unroll
    for (int stage = 0; stage < 3; ++stage) {
        int distance = 1 << stage;
        u32 low = stage == 0 ? 0x55555555 : stage == 1 ? 0x33333333 : 0x0f0f0f0f;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            if (i & distance) continue;
            u32 first = words[i], second = words[i | distance];
            words[i] = (first & low) | (second << distance & ~low);
            words[i | distance] = (first >> distance & low) | (second & ~low);
        }
    }
}

DEVICE void write_planes(u32* planes, int width, const Block& residuals) {
#pragma unroll 1
    for (int byte = 0; 8 * byte < width; ++byte) {
        u32 words[8], pair = 0x40 + 0x11 * byte;  // selects this byte of each of two words
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            u32 low = __byte_perm(residuals[i], residuals[i + 8], pair);
            u32 high = __byte_perm(residuals[i + 16], residuals[i + 24], pair);
            words[i] = __byte_perm(low, high, 0x5410);
        }
        transpose_bytes(words);
#pragma unroll
        for (int i = 0; i < 8; ++i)
            if (8 * byte + i < width) planes[8 * byte + i] = words[i];
    }
}

DEVICE void read_planes(const u32* planes, int width, Block& residuals) {
#pragma unroll
    for (int slot = 0; slot < 32; ++slot) residuals[slot] = 0;
#pragma unroll 1
    for (int byte = (width + 7) / 8 - 1; byte >= 0; --byte) {
        u32 words[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) words[i] = 8 * byte + i < width ? planes[8 * byte + i] : 0;
        transpose_bytes(words);
#pragma unroll
        for (int slot = 0; slot < 32; ++slot)  // shifts up by a byte, and brings the new one in
            residuals[slot] = __byte_perm(residuals[slot], words[slot % 8], 0x2104 + slot / 8);
    }
}
