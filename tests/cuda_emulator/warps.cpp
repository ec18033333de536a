// Runs a kernel's warps one after another, with each lane as a fibre, and checks every memory access.
// Kernels are compiled with sanitizer instrumentation but linked to the hooks below, not to a sanitizer.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include "warps.h"

#include <setjmp.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

struct Range {
    char *start, *stop;
    bool holds(const void* address, size_t size) const { return address >= start && (char*)address + size <= stop; }
};

namespace {

struct Lane {
    jmp_buf resume;
    bool finished;
    int line;
};

// The last accesses to one byte of shared memory. An epoch runs from one __syncwarp to the next.
struct Shadow {
    int writer = -1, write_epoch = 0, read_epoch = 0;
    uint32_t readers = 0;
    bool atomic = false;
};

alignas(16) char stacks[32][1 << 16];
Lane lanes[32];
jmp_buf scheduler;
uint64_t brought[32], gathered[32];
int lane, warp, block, epoch;
bool synchronising;
char fault_text[200];

const warps::Entry* entry;
Range job, shared;
std::vector<Range> tensors;
std::vector<Shadow> shadows;
std::mt19937 shuffler(0);

void note_fault(const char* what) {
    snprintf(fault_text, sizeof fault_text, "%s in block %d, warp %d, lane %d", what, block, warp, lane);
}

[[noreturn]] void fault(const char* what) {
    note_fault(what);
    _longjmp(scheduler, 1);
}

void yield() {
    if (!_setjmp(lanes[lane].resume)) _longjmp(scheduler, 1);
}

void lane_main() {
    yield();
    for (;;) {
        entry->run(job.start);
        lanes[lane].finished = true;
        yield();
    }
}

// ucontext only makes the stacks, because each of its switches costs a system call.
void start_lanes() {
    for (lane = 0; lane < 32; ++lane) {
        static ucontext_t context;
        getcontext(&context);
        context.uc_stack.ss_sp = stacks[lane];
        context.uc_stack.ss_size = sizeof stacks[lane];
        makecontext(&context, lane_main, 0);
        if (!_setjmp(scheduler)) setcontext(&context);
    }
}

void resume_lane() {
    if (!_setjmp(scheduler)) _longjmp(lanes[lane].resume, 1);
}

bool run_warp() {
    for (Lane& each : lanes) each.finished = false;
    for (;;) {
        int first = shuffler() % 32, stride = shuffler() % 16 * 2 + 1;
        for (int turn = 0; turn < 32; ++turn) {
            lane = (first + turn * stride) % 32;
            resume_lane();
            if (*fault_text) return false;
        }
        for (lane = 1; lane < 32; ++lane) {
            const Lane &one = lanes[0], &other = lanes[lane];
            if (one.finished != other.finished || (!one.finished && one.line != other.line))
                return note_fault("lanes diverged at a warp-wide call"), false;
        }
        if (lanes[0].finished) return true;
        memcpy(gathered, brought, sizeof brought);
        epoch += synchronising;
    }
}

void check_shared(Shadow& shadow, bool writes, bool atomic) {
    if (shadow.writer < 0 && (!writes || atomic)) fault("read of unwritten shared memory");
    if (shadow.writer >= 0 && shadow.writer / 32 != warp) fault("shared memory race between warps");
    bool after_write = shadow.writer >= 0 && shadow.writer % 32 != lane && shadow.write_epoch == epoch;
    if (shadow.read_epoch != epoch) shadow.readers = 0;
    if ((after_write && !(atomic && shadow.atomic)) || (writes && shadow.readers & ~(1u << lane)))
        fault("shared memory race between lanes");
    shadow.read_epoch = epoch;
    if (writes) shadow = {32 * warp + lane, epoch, epoch, shadow.readers, atomic};
    else shadow.readers |= 1u << lane;
}

void check(void* address, size_t size, bool writes, bool atomic = false) {
    if (Range{stacks[lane], stacks[lane] + sizeof stacks[lane]}.holds(address, size)) return;
    if (shared.holds(address, size)) {
        for (size_t i = 0; i < size; ++i) check_shared(shadows[(char*)address - shared.start + i], writes, atomic);
        return;
    }
    for (const Range& tensor : tensors)
        if (tensor.holds(address, size)) return;
    if (writes) fault("write out of bounds");
    if (!job.holds(address, size) && !Range{(char*)gathered, (char*)(gathered + 32)}.holds(address, size))
        fault("read out of bounds");
}

const uint64_t* meet(unsigned mask, uint64_t value, int line, bool orders_memory) {
    if (mask != 0xffffffff) fault("a partial mask, which is not emulated,");
    brought[lane] = value;
    lanes[lane].line = line;
    synchronising = orders_memory;
    yield();
    return gathered;
}

}  // namespace

warps::Index warps::thread_index() { return {unsigned(32 * warp + lane)}; }
warps::Index warps::block_index() { return {unsigned(block)}; }
const uint64_t* warps::exchange(unsigned mask, uint64_t value, int line) { return meet(mask, value, line, false); }
void warps::synchronise(unsigned mask, int line) { meet(mask, 0, line, true); }
void warps::note_atomic(void* address, size_t size) { check(address, size, true, true); }

extern "C" {

// Runs the thread blocks in the order given. Returns what went wrong, or an empty string.
const char* launch(const warps::Entry* kernel, char** parameters, const int* blocks, int block_count, int threads,
                   const Range* ranges, int range_count) {
    entry = kernel;
    job = {parameters[0], parameters[0] + kernel->job_size};
    shared = {kernel->shared_start, kernel->shared_stop};
    tensors.assign(ranges, ranges + range_count);
    *fault_text = 0;
    start_lanes();
    for (int i = 0; i < block_count; ++i) {
        block = blocks[i];
        shadows.assign(shared.stop - shared.start, Shadow());
        for (warp = 0; warp < threads / 32; ++warp)
            if (!run_warp()) return fault_text;
    }
    return fault_text;
}

#define ACCESS_HOOKS(SIZE)                                                \
    void __tsan_read##SIZE(void* address) { check(address, SIZE, false); } \
    void __tsan_write##SIZE(void* address) { check(address, SIZE, true); }
ACCESS_HOOKS(1) ACCESS_HOOKS(2) ACCESS_HOOKS(4) ACCESS_HOOKS(8) ACCESS_HOOKS(16)
void __tsan_read_range(void* address, size_t size) { check(address, size, false); }
void __tsan_write_range(void* address, size_t size) { check(address, size, true); }
void __tsan_init() {}

void __ubsan_handle_type_mismatch_v1() { fault("misaligned access"); }
void __ubsan_handle_out_of_bounds() { fault("array index out of bounds"); }
void __ubsan_handle_shift_out_of_bounds() { fault("shift out of range"); }
void __ubsan_handle_add_overflow() { fault("signed overflow"); }
void __ubsan_handle_sub_overflow() { fault("signed overflow"); }
void __ubsan_handle_mul_overflow() { fault("signed overflow"); }
void __ubsan_handle_negate_overflow() { fault("signed overflow"); }
void __ubsan_handle_divrem_overflow() { fault("division by zero"); }
void __ubsan_handle_float_cast_overflow() { fault("float out of an integer's range"); }
}
