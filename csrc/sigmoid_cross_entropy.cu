// Sigmoid cross-entropy and its gradient in one pass, from one exponential.
// Each block writes its own sum, with no atomics, so the loss has the same bits on every run.

template <class T, int N>
KERNEL loss_and_gradient(const T* __restrict__ logits, const float* __restrict__ targets, float batch_size, i64 count,
                         float* __restrict__ gradient, double* __restrict__ sums) {
    const i64 at = thread_number() * N;
    double total = 0;
    if (at < count) {
        const auto x = load<N>(logits + at), t = load<N>(targets + at);
        Pack<float, N> slope;
        float loss = 0;
        UNROLL for (int i = 0; i < N; i++) {
            const float e = expf(-fabsf(x[i]));
            loss += fmaf(x[i], (x[i] > 0) - t[i], log1pf(e));
            slope[i] = ((x[i] > 0 ? 1 : e) / (1 + e) - t[i]) / batch_size;
        }
        store(gradient + at, slope);
        total = loss;
    }

    __shared__ double of_warp[BLOCK / WARP];
    UNROLL for (int apart = WARP / 2; apart > 0; apart /= 2) total += __shfl_xor_sync(ALL_LANES, total, apart);
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = total;
    __syncthreads();
    if (threadIdx.x == 0) {
        UNROLL for (int warp = 1; warp < BLOCK / WARP; warp++) total += of_warp[warp];
        sums[blockIdx.x] = total / batch_size;
    }
}
