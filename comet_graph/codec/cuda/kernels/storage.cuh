// Where a packed tensor's words lie. See scratch.py.
#pragma once
#include "warp.cuh"

struct Storage {
    u32* room;      // device memory: the directory, and the chunks that start below `limit`
    u32* overflow;  // pinned host memory: the other chunks, from word `limit` on
    i64 limit;

    DEVICE u32* at(i64 word) const { return (word < limit ? room : overflow - limit) + word; }
};
