// What the emulator's scheduler offers to a kernel.
#pragma once
#include <stddef.h>
#include <stdint.h>

namespace warps {

struct Index {
    unsigned x;
};

Index thread_index();
Index block_index();

// Waits for all 32 lanes at the same `line`, and returns the value that each one brought.
const uint64_t* exchange(unsigned mask, uint64_t value, int line);

// Like `exchange`, and also orders shared memory, which a shuffle or vote does not.
void synchronise(unsigned mask, int line);

void note_atomic(void* address, size_t size);

struct Entry {
    void (*run)(const void* job);
    size_t job_size;
    char *shared_start, *shared_stop;
};

}  // namespace warps
