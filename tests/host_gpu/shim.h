// Enough of CUDA to run csrc/ on the host. A block's threads are fibres, which take turns at barriers and shuffles.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define UNCHECKED __attribute__((noinline, no_sanitize("address", "undefined")))

using std::max, std::min;

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct { unsigned x; } threadIdx, blockIdx;

inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }

[[noreturn]] inline void fail(const char* why) {
    fprintf(stderr, "%s\n", why);
    exit(1);
}

namespace fibres {

constexpr unsigned THREADS = 256, LANES = 32, HOST = THREADS;

void* resume_at[THREADS + 1][5];
std::function<void()> kernel;
unsigned running = HOST, idle_turns;

// swapcontext would make a system call at every switch.
UNCHECKED void jump(void** to) { __builtin_longjmp(to, 1); }
UNCHECKED void switch_to(unsigned next) {
    if (!__builtin_setjmp(resume_at[running])) jump(resume_at[threadIdx.x = running = next]);
}

struct Barrier {
    unsigned arrived = 0, round = 0;

    void wait(unsigned expected) {
        const unsigned mine = round;
        idle_turns = 0;
        if (++arrived == expected) arrived = 0, round++;
        while (round == mine) {
            if (++idle_turns > 4 * THREADS) fail("deadlock: some threads never reach a barrier or a shuffle");
            switch_to(HOST);
        }
    }
} of_block, of_warp[THREADS / LANES];

bool finished[THREADS];

void live() {
    for (;;) {
        switch_to(HOST);
        kernel();
        finished[running] = true, idle_turns = 0;
    }
}

UNCHECKED void start(unsigned thread) {
    constexpr int STACK = 1 << 17;
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = malloc(STACK), .ss_flags = 0, .ss_size = STACK};
    makecontext(&context, live, 0);
    if (!__builtin_setjmp(resume_at[HOST])) running = thread, setcontext(&context);
}

// Blocks run last to first: a thread that writes past its own part then spoils a finished one, and is seen.
void run(unsigned grid) {
    for (blockIdx.x = grid; blockIdx.x--;) {
        std::fill_n(finished, THREADS, false);
        while (std::count(finished, finished + THREADS, false))
            for (unsigned thread = 0; thread < THREADS; thread++)
                if (!finished[thread]) switch_to(thread);
    }
}

// What every lane of this warp offered. Two buffers take turns, so one barrier is enough.
template <class T>
const T* exchange(unsigned mask, T value) {
    static T offered[2][THREADS];
    if (mask != 0xffffffff) fail("only whole warps are emulated");
    Barrier& barrier = of_warp[running / LANES];
    T* buffer = offered[barrier.round % 2];
    buffer[running] = value;
    barrier.wait(LANES);
    return buffer + running / LANES * LANES;
}

}  // namespace fibres

inline void __syncthreads() { fibres::of_block.wait(fibres::THREADS); }

template <class T> T __shfl_sync(unsigned mask, T value, unsigned lane) { return fibres::exchange(mask, value)[lane % 32]; }
template <class T> T __shfl_xor_sync(unsigned mask, T value, int bits) { return __shfl_sync(mask, value, threadIdx.x ^ bits); }
template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned by) {
    return __shfl_sync(mask, value, threadIdx.x % 32 < by ? threadIdx.x : threadIdx.x - by);
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
    const bool* votes = fibres::exchange(mask, vote);
    unsigned bits = 0;
    for (int lane = 0; lane < 32; lane++) bits |= unsigned(votes[lane]) << lane;
    return bits;
}
