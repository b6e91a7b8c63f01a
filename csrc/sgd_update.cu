// Caffe's SGD step and the low-precision copy of the weights, in one pass: 20 bytes a parameter in bf16.
// The rate is read from memory, so that a captured graph follows the schedule. So is `unscale`, which undoes the loss
// scale if there is one, and is zero for a step that overflowed.

template <class Gradient, class Copy, int N>
KERNEL update(float* __restrict__ weight, float* __restrict__ velocity, const Gradient* __restrict__ gradient,
              Copy* __restrict__ lowered, const float* __restrict__ rate, const float* __restrict__ unscale,
              float momentum, float decay, i64 count) {
    const i64 at = thread_number() * N;
    const float factor = unscale ? *unscale : 1;
    if (at >= count || factor == 0) return;
    auto w = load<N>(weight + at), v = load<N>(velocity + at);
    const auto g = load<N>(gradient + at);
    UNROLL for (int i = 0; i < N; i++) {
        v[i] = fmaf(v[i], momentum, fmaf(w[i], decay, g[i] * factor) * *rate);
        w[i] -= v[i];
    }
    store(velocity + at, v);
    store(weight + at, w);
    if (lowered) store(lowered + at, w);
}
