// The entropy coder's unary stream. A block's codes take under 96 bits, so a lane holds them in three registers,
// and the warp joins or splits the stream in shared memory.
#pragma once
#include "coders.cuh"

constexpr int STREAM_WORDS = 128;  // 96 at most are used, and a lane's last access may run three further

struct Stream {
    u32* words;  // in shared memory: STREAM_WORDS, then 32 more for the decoder
    int length;  // in bytes, with none left out
    int kept;    // bytes that are not zero

    DEVICE u8* bytes() const { return (u8*)words; }
    DEVICE int map_length() const { return (length + 7) / 8; }
    DEVICE bool sparse() const { return map_length() + kept < length; }
    DEVICE int stored_bytes() const { return length ? 2 + min(length, map_length() + kept) : 0; }
};

DEVICE void clear_stream(u32* words) {
#pragma unroll
    for (int i = 0; i < STREAM_WORDS / 32; ++i) words[32 * i + lane()] = 0;
    __syncwarp();
}

DEVICE int nonzero_bytes(u32 word) { return __popc((((word & 0x7f7f7f7f) + 0x7f7f7f7f) | word) & 0x80808080); }

DEVICE Stream build_stream(u32* words, const Block& residuals, const Code& code) {
    u32 stops[3] = {};  // the zeros that end each code
    int length = 0;
#pragma unroll
    for (int slot = 0; slot < 32; ++slot) {
        length += (u32)residuals[slot] >> code.width;
#pragma unroll
        for (int i = 0; i < 3; ++i) stops[i] |= __funnelshift_lc(0, 1, length - 32 * i);  // 0 outside word i
        ++length;
    }
    if (!code.unary) length = 0;
    Sum bits = warp_sum(length);

    clear_stream(words);
    u32 previous = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        u32 ones = i < 3 ? ~stops[i % 3] & low_bits(max(length - 32 * i, 0)) : 0;
        u32 shifted = __funnelshift_l(previous, ones, bits.before);
        if (shifted) atomicOr(words + bits.before / 32 + i, shifted);
        previous = ones;
    }
    __syncwarp();

    int kept = 0;
#pragma unroll
    for (int i = 0; i < 3; ++i) kept += nonzero_bytes(words[32 * i + lane()]);
    return {words, (bits.total + 7) / 8, warp_sum(kept).total};
}

DEVICE void write_stream(u8* out, const Stream& stream) {
    if (lane() == 0) *(u16*)out = stream.length | (stream.sparse() ? SPARSE_TAIL : 0);
    out += 2;
    if (!stream.sparse()) {
#pragma unroll 1
        for (int at = lane(); at < stream.length; at += 32) out[at] = stream.bytes()[at];
        return;
    }
    u8* next = out + stream.map_length();
#pragma unroll 1
    for (int first = 0; first < stream.length; first += 32) {
        u8 byte = stream.bytes()[first + lane()];
        u32 present = __ballot_sync(ALL, byte != 0);
        if (lane() < 4 && first + 8 * lane() < stream.length) out[first / 8 + lane()] = present >> 8 * lane();
        if (byte) next[rank_in(present)] = byte;
        next += __popc(present);
    }
}

// Copies the stream to shared memory, and puts back the zero bytes that were left out.
DEVICE void read_stream(const u8* in, u32* words) {
    int tag = *(const u16*)in, length = tag & (SPARSE_TAIL - 1);
    u8* bytes = (u8*)words;
    in += 2;
    clear_stream(words);
    if (tag & SPARSE_TAIL) {
        const u8* next = in + (length + 7) / 8;
#pragma unroll 1
        for (int first = 0; first < length; first += 32) {
            int at = first + lane();
            bool is_kept = at < length && (in[at / 8] >> at % 8 & 1);
            u32 present = __ballot_sync(ALL, is_kept);
            if (is_kept) bytes[at] = next[rank_in(present)];
            next += __popc(present);
        }
    } else {
#pragma unroll 4
        for (int at = lane(); at < length; at += 32) bytes[at] = in[at];
    }
    __syncwarp();
}

// The place just after the n-th set bit, counting from 1.
DEVICE int after_nth_bit(u32 word, int n) {
    int place = 0;
#pragma unroll
    for (int step = 16; step; step /= 2)
        if (__popc(word & low_bits(place + step)) < n) place += step;
    return place + 1;
}

// The bit at which the stream's `rank`-th block begins: just after zero number 32 * rank.
DEVICE int find_block(u32* words, int rank) {
    u32* starts = words + STREAM_WORDS;
    u32 stops[3];
#pragma unroll
    for (int i = 0; i < 3; ++i) stops[i] = ~words[3 * lane() + i];
    int seen = warp_sum(__popc(stops[0]) + __popc(stops[1]) + __popc(stops[2])).before;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
        int next_block = seen / 32 + 1, missing = 32 - seen % 32;
        if (next_block < 32 && __popc(stops[i]) >= missing)
            starts[next_block] = 32 * (3 * lane() + i) + after_nth_bit(stops[i], missing);
        seen += __popc(stops[i]);
    }
    __syncwarp();
    return rank ? starts[rank] : 0;
}

// Adds the residuals' high bits. `users` is the vote of the blocks that have any.
DEVICE void add_high_bits(u32* words, u32 users, const Code& code, Block& residuals) {
    int start = find_block(words, code.unary ? rank_in(users) : 0);
    u32 stops[3];  // reversed, because the hardware counts leading zeros
#pragma unroll
    for (int i = 0; i < 3; ++i) {
        u32 ones = __funnelshift_r(words[start / 32 + i], words[start / 32 + i + 1], start);
        stops[i] = code.unary ? __brev(~ones) : ALL;
    }
#pragma unroll
    for (int slot = 0; slot < 32; ++slot) {
        int high = 0;
        if (stops[0] == 0) {  // a number is under 64, so its stop is in the next word
            high = 32;
            stops[0] = stops[1];
            stops[1] = stops[2];
        }
        int ones = __clz(stops[0]);
        residuals[slot] |= (high + ones) << code.width;
        stops[0] = __funnelshift_lc(stops[1], stops[0], ones + 1);
        stops[1] = __funnelshift_lc(stops[2], stops[1], ones + 1);
        stops[2] = __funnelshift_lc(0, stops[2], ones + 1);
    }
}
