// CUDA's built-ins for a host compiler, as NVIDIA's manuals define them. Then the kernel ENTRY from the file SOURCE.
#include "warps.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("shared_memory")))
#define threadIdx warps::thread_index()
#define blockIdx warps::block_index()
#define LINE int line = __builtin_LINE()

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

// Both arguments must have one type, which is stricter than CUDA.
template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
inline int abs(int value) { return value < 0 ? -value : value; }
inline float fabsf(float value) { return __builtin_fabsf(value); }
inline float fmaxf(float a, float b) { return __builtin_fmaxf(a, b); }
inline float fminf(float a, float b) { return __builtin_fminf(a, b); }
inline float sqrtf(float value) { return __builtin_sqrtf(value); }
inline float expf(float value) { return __builtin_expf(value); }
inline float erff(float value) { return __builtin_erff(value); }
inline float tanhf(float value) { return __builtin_tanhf(value); }
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double sqrt(double value) { return __builtin_sqrt(value); }

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline int __float2int_rd(float value) { return (int)__builtin_floorf(value); }

inline int __popc(unsigned value) { return __builtin_popcount(value); }
inline int __clz(unsigned value) { return value ? __builtin_clz(value) : 32; }
inline int __ffs(unsigned value) { return __builtin_ffs(value); }
inline unsigned __brev(unsigned value) {
    unsigned reversed = 0;
    for (int bit = 0; bit < 32; ++bit) reversed |= (value >> bit & 1) << (31 - bit);
    return reversed;
}

inline uint64_t joined(unsigned low, unsigned high) { return (uint64_t)high << 32 | low; }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) { return joined(low, high) << by % 32 >> 32; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) { return joined(low, high) >> by % 32; }
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned by) {
    return joined(low, high) << min(by, 32u) >> 32;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    unsigned result = 0;
    for (int i = 0; i < 4; ++i) result |= (joined(low, high) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

inline void __stwb(uint4* address, uint4 value) { *address = value; }
template <class T> T __ldcg(const T* address) { return *address; }
inline void __threadfence() {}

template <class T> __attribute__((no_sanitize("thread"))) T atomicAdd(T* address, T value) {
    warps::note_atomic(address, sizeof(T));
    return (*address += value) - value;
}
template <class T> __attribute__((no_sanitize("thread"))) void atomicOr(T* address, T value) {
    warps::note_atomic(address, sizeof(T));
    *address |= value;
}

inline void __syncwarp(unsigned mask = 0xffffffff, LINE) { warps::synchronise(mask, line); }

template <class T> T __shfl_sync(unsigned mask, T value, int source, LINE) {
    uint64_t bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    bits = warps::exchange(mask, bits, line)[source % 32];
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int flip, LINE) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ flip, line);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, int distance, LINE) {
    int lane = threadIdx.x % 32;
    return __shfl_sync(mask, value, lane < distance ? lane : lane - distance, line);
}
__attribute__((no_sanitize("thread"))) inline unsigned __ballot_sync(unsigned mask, bool vote, LINE) {
    const uint64_t* votes = warps::exchange(mask, vote, line);
    unsigned ballot = 0;
    for (int lane = 0; lane < 32; ++lane) ballot |= votes[lane] << lane;
    return ballot;
}
inline bool __any_sync(unsigned mask, bool vote, LINE) { return __ballot_sync(mask, vote, line); }
__attribute__((no_sanitize("thread"))) inline int __reduce_min_sync(unsigned mask, int value, LINE) {
    const uint64_t* values = warps::exchange(mask, value, line);
    for (int lane = 0; lane < 32; ++lane) value = min(value, (int)values[lane]);
    return value;
}

// What the kernels write in PTX.
inline float half_to_float(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }
inline uint16_t float_to_half(float value) { return __builtin_bit_cast(uint16_t, (_Float16)value); }
inline uint16_t float_to_bfloat(float value) {
    unsigned kept = __float_as_uint(value) >> 16, dropped = __float_as_uint(value) & 0xffff;
    return value != value ? 0x7fff : kept + (dropped > 0x8000 || (dropped == 0x8000 && kept % 2));
}

#include SOURCE

template <class Job>
Job job_of(void (*)(Job));
using Job = decltype(job_of(ENTRY));

__attribute__((no_sanitize("thread"))) static void run(const void* bytes) {
    Job job;
    __builtin_memcpy((void*)&job, bytes, sizeof job);
    ENTRY(job);
}

// The linker defines these if the kernel has shared memory.
extern __attribute__((weak)) char __start_shared_memory[], __stop_shared_memory[];
extern "C" const warps::Entry entry = {run, sizeof(Job), __start_shared_memory, __stop_shared_memory};
