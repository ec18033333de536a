// The start of a chunk: its header word, and each block's mode and anchor.
#pragma once
#include "coders.cuh"

struct Header {
    int exceptions, centre, mode_base, mode_planes, anchor_planes;
    u32 far;  // the blocks whose anchor takes a word

    DEVICE int modes_at() const { return far ? 2 : 1; }
    DEVICE int anchors_at() const { return modes_at() + mode_planes; }
    DEVICE int far_anchors_at() const { return anchors_at() + anchor_planes; }
    DEVICE int words() const { return far_anchors_at() + __popc(far); }
};

DEVICE Header plan_header(int mode, int anchor, int exceptions) {
    Header header;
    header.exceptions = exceptions;
    header.mode_base = warp_min(mode);
    header.mode_planes = bit_length(warp_max(mode) - header.mode_base);

    bool near = anchor >= -128 && anchor <= 127;
    header.centre = (warp_min(near ? anchor : 127) + warp_max(near ? anchor : -128) + 1) >> 1;
    int length = bit_length(zigzag(anchor - header.centre));
    int fewest_words = header.anchor_planes = warp_max(length);
    header.far = 0;
#pragma unroll 1
    for (int planes = header.anchor_planes - 1; planes >= 0; --planes) {
        u32 far = __ballot_sync(ALL, length > planes);
        int words = planes + 1 + __popc(far);
        if (words < fewest_words) {
            fewest_words = words;
            header.anchor_planes = planes;
            header.far = far;
        }
    }
    return header;
}

DEVICE void write_header(u32* chunk, const Header& header, int mode, int anchor) {
    if (lane() == 0) {
        chunk[0] = header.exceptions | (header.centre & 255) << CENTRE_AT | header.mode_base << MODE_BASE_AT |
                   header.mode_planes << MODE_PLANES_AT | header.anchor_planes << ANCHOR_PLANES_AT |
                   (u32)(header.far != 0) << FAR_AT;
        if (header.far) chunk[1] = header.far;
    }
    u32 distance = zigzag(anchor - header.centre);
    write_lane_planes(chunk + header.modes_at(), header.mode_planes, mode - header.mode_base);
    write_lane_planes(chunk + header.anchors_at(), header.anchor_planes, distance);
    if (header.far >> lane() & 1) chunk[header.far_anchors_at() + rank_in(header.far)] = distance;
}

// `word` is the chunk's first.
DEVICE Header read_header(const u32* chunk, u32 word) {
    Header header;
    header.exceptions = word & 255;
    header.centre = (signed char)(word >> CENTRE_AT);
    header.mode_base = word >> MODE_BASE_AT & 127;
    header.mode_planes = word >> MODE_PLANES_AT & 7;
    header.anchor_planes = word >> ANCHOR_PLANES_AT & 31;
    header.far = word >> FAR_AT ? chunk[1] : 0;
    return header;
}

DEVICE Code read_code(const u32* chunk, const Header& header, int coder) {
    int mode = header.mode_base + read_lane_planes(chunk + header.modes_at(), header.mode_planes, lane());
    u32 distance = read_lane_planes(chunk + header.anchors_at(), header.anchor_planes, lane());
    if (header.far >> lane() & 1) distance = chunk[header.far_anchors_at() + rank_in(header.far)];
    return code_of(mode, header.centre + unzigzag(distance), coder);
}
