// What every kernel shares. kernels/cuda.py puts it before each source. It includes nothing, so NVRTC needs no headers.

using i64 = long long;
using u8 = unsigned char;

[[maybe_unused]] constexpr int WARP = 32;
constexpr int BLOCK = 256;  // threads; kernels/cuda.py has the same number
[[maybe_unused]] constexpr unsigned ALL_LANES = 0xffffffff;

// Two blocks to a multiprocessor allow 128 registers. Left to choose, the compiler spills to fit more blocks.
#define KERNEL __global__ __launch_bounds__(BLOCK, 2) void
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

struct bf16 { unsigned short bits; };
struct fp16 { unsigned short bits; };

INLINE float widen(float x) { return x; }
INLINE float widen(bf16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
INLINE void narrow(float x, float& to) { to = x; }

INLINE void narrow(float x, bf16& to) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(x));
#else
    const unsigned bits = __float_as_uint(x);  // round to nearest even, whose carry would turn some NaNs into zero
    to.bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

#ifdef __CUDA_ARCH__
INLINE float widen(fp16 x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}
INLINE void narrow(float x, fp16& to) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(x)); }
#else
INLINE float widen(fp16 x) { return __builtin_bit_cast(_Float16, x); }
INLINE void narrow(float x, fp16& to) { to = __builtin_bit_cast(fp16, _Float16(x)); }
#endif

// N neighbouring values, moved 16 bytes to an instruction. N is 8, or 1 where a size or an address doesn't allow that.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    T at[N];
    INLINE T& operator[](int i) { return at[i]; }
    INLINE const T& operator[](int i) const { return at[i]; }
};

// A pack is copied as whole words: left to itself, the compiler splits some into their elements.
template <int BYTES> struct Word { using type = uint4; };
template <> struct Word<8> { using type = uint2; };
template <> struct Word<4> { using type = unsigned; };
template <> struct Word<2> { using type = unsigned short; };
template <> struct Word<1> { using type = u8; };

template <class T, int N>
INLINE void copy(const void* from, void* to) {
    using Unit = typename Word<sizeof(T) * N>::type;
    UNROLL for (unsigned i = 0; i < sizeof(T) * N / sizeof(Unit); i++) ((Unit*)to)[i] = ((const Unit*)from)[i];
}

template <int N, class T>
INLINE Pack<float, N> load(const T* from) {
    Pack<T, N> stored;
    Pack<float, N> values;
    copy<T, N>(from, &stored);
    UNROLL for (int i = 0; i < N; i++) values[i] = widen(stored[i]);
    return values;
}

template <int N, class T>
INLINE void store(T* to, const Pack<float, N>& values) {
    Pack<T, N> stored;
    UNROLL for (int i = 0; i < N; i++) narrow(values[i], stored[i]);
    copy<T, N>(&stored, to);
}

INLINE i64 thread_number() { return i64(blockIdx.x) * BLOCK + threadIdx.x; }
