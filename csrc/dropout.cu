// Dropout whose mask is a hash of (seed, step, sample, unit): no generator state and no stored mask.
// The step is read from memory, so that a captured graph draws a new mask on every replay.

INLINE unsigned mix(unsigned x) {
    x = (x ^ x >> 16) * 0x21f0aaad;
    x = (x ^ x >> 15) * 0x735a2d97;
    return x ^ x >> 15;
}

template <class T, int N>
KERNEL mask(const T* __restrict__ x, i64 threshold, float scale, i64 seed, const i64* __restrict__ step,
            i64 first_sample, int units, i64 count, T* __restrict__ y) {
    const i64 at = thread_number() * N;
    if (at >= count) return;
    const unsigned key = mix(mix(mix(seed) + *step) + first_sample + at / units), unit = at % units;
    auto values = load<N>(x + at);
    UNROLL for (int i = 0; i < N; i++) values[i] = mix(key ^ mix(unit + i)) < threshold ? 0 : values[i] * scale;
    store(y + at, values);
}
