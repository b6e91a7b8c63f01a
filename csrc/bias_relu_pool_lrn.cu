// Everything between two convolutions, fused: bias, ReLU, max-pool and local response normalisation, channels-last.
//
// A thread holds N channels of one pixel, and a warp holds neighbouring packs, so LRN gets the channels on either side
// by shuffles. The lanes at a warp's ends are a halo: they compute what the inner lanes need, and write nothing.
// Offsets are 32-bit within an image, where they are divided, and 64-bit between images.

constexpr int REACH = 2;  // channels on each side
constexpr float ALPHA = 1e-4f / (2 * REACH + 1), BETA = 0.75f;

// Which pack of which image a thread works on. A lane with none of its own gets the nearest, and takes part in shuffles.
template <int N, int HALO>
struct Place {
    int n, at, channel;
    bool writes;

    INLINE Place(int blocks_per_image, int values_per_image, int channels) {
        const int lane = threadIdx.x % WARP, warp = (blockIdx.x % blocks_per_image * BLOCK + threadIdx.x) / WARP;
        const int wanted = (warp * (WARP - 2 * HALO) + lane - HALO) * N;
        n = blockIdx.x / blocks_per_image;
        at = max(0, min(wanted, values_per_image - N));
        channel = at % channels;
        writes = lane >= HALO && lane < WARP - HALO && wanted < values_per_image;
    }
};

INLINE float relu(float x) { return x < 0 ? 0 : x; }  // NaN stays NaN

template <int N>
INLINE Pack<float, N> activate(Pack<float, N> x, const float* bias) {
    const auto b = load<N>(bias);
    UNROLL for (int i = 0; i < N; i++) x[i] = relu(x[i] + b[i]);
    return x;
}

// Each channel's sum with those within REACH of it.
template <int N>
INLINE Pack<float, N> local_sums(const Pack<float, N>& own, int channel, int channels) {
    float wide[N + 2 * REACH];
    UNROLL for (int j = -REACH; j < N + REACH; j++) {
        const int lanes_away = (j + REACH * N) / N - REACH;
        float value = own[j - lanes_away * N];
        if (lanes_away) value = __shfl_sync(ALL_LANES, value, (threadIdx.x + lanes_away) % WARP);
        wide[j + REACH] = !lanes_away || (channel + j >= 0 && channel + j < channels) ? value : 0;
    }
    Pack<float, N> sums = {};
    UNROLL for (int i = 0; i < N; i++) {
        UNROLL for (int j = 0; j <= 2 * REACH; j++) sums[i] += wide[i + j];
    }
    return sums;
}

template <int N>
INLINE Pack<float, N> lrn_bases(Pack<float, N> a, int channel, int channels) {
    UNROLL for (int i = 0; i < N; i++) a[i] *= a[i];
    a = local_sums(a, channel, channels);
    UNROLL for (int i = 0; i < N; i++) a[i] = fmaf(a[i], ALPHA, 1);
    return a;
}

INLINE float lrn_scale(float base) { return sqrtf(sqrtf(base)) / base; }  // base to the power of -BETA

// WINDOW is the pool's side, which lets its loads all start at once, or 0 for a side known only at run time.
template <class T, int N, int WINDOW, bool LRN>
KERNEL forward(const T* __restrict__ x, const float* __restrict__ bias, int height, int width, int channels, int rows,
               int columns, int any_window, int stride, int padding, int blocks_per_image, T* __restrict__ maxima,
               u8* __restrict__ places, T* __restrict__ y) {
    const int window = WINDOW ? WINDOW : any_window, values_per_image = rows * columns * channels;
    const Place<N, LRN ? (REACH + N - 1) / N : 0> own(blocks_per_image, values_per_image, channels);
    const int pixel = own.at / channels;
    const int top = pixel / columns * stride - padding, left = pixel % columns * stride - padding;
    const T* image = x + i64(own.n) * height * width * channels + own.channel;

    Pack<float, N> best;
    Pack<u8, N> winners = {};
    UNROLL for (int c = 0; c < N; c++) best[c] = __uint_as_float(0xff800000);  // minus infinity
    UNROLL for (int i = 0; i < window; i++) {
        UNROLL for (int j = 0; j < window; j++) {
            const int row = max(0, min(top + i, height - 1)), column = max(0, min(left + j, width - 1));
            const bool inside = row == top + i && column == left + j;
            const auto value = load<N>(image + (row * width + column) * channels);
            UNROLL for (int c = 0; c < N; c++) {
                if (inside && (value[c] > best[c] || value[c] != value[c])) best[c] = value[c], winners[c] = i * window + j;
            }
        }
    }

    auto a = activate(best, bias + own.channel);
    if (LRN) {
        const auto bases = lrn_bases(a, own.channel, channels);
        UNROLL for (int c = 0; c < N; c++) a[c] *= lrn_scale(bases[c]);
    }
    if (!own.writes) return;
    const i64 at = i64(own.n) * values_per_image + own.at;
    store(maxima + at, best);
    copy<u8, N>(&winners, places + at);
    store(y + at, a);
}

// With y = a * s^-BETA, the gradient of a is dy * s^-BETA - 2 * ALPHA * BETA * a * (the local sum of dy * y / s).
template <class T, int N, bool LRN>
KERNEL backward_to_maxima(const T* __restrict__ dy, const T* __restrict__ maxima, const float* __restrict__ bias,
                          int values_per_image, int channels, int blocks_per_image, float* __restrict__ d_maxima) {
    const Place<N, LRN ? (2 * REACH + N - 1) / N : 0> own(blocks_per_image, values_per_image, channels);
    const i64 at = i64(own.n) * values_per_image + own.at;
    const auto a = activate(load<N>(maxima + at), bias + own.channel);
    auto gradient = load<N>(dy + at);
    if (LRN) {
        const auto bases = lrn_bases(a, own.channel, channels);
        Pack<float, N> shares;
        UNROLL for (int c = 0; c < N; c++) {
            gradient[c] *= lrn_scale(bases[c]);
            shares[c] = gradient[c] * a[c] / bases[c];
        }
        shares = local_sums(shares, own.channel, channels);
        UNROLL for (int c = 0; c < N; c++) gradient[c] = fmaf(a[c] * shares[c], -2 * ALPHA * BETA, gradient[c]);
    }
    UNROLL for (int c = 0; c < N; c++) gradient[c] = a[c] == 0 ? 0 : gradient[c];
    if (own.writes) store(d_maxima + at, gradient);
}

// Each input gathers from the windows that it won, so it is written once, with no zeroing and no atomics.
template <class T, int N>
KERNEL backward_through_pool(const float* __restrict__ d_maxima, const u8* __restrict__ places, int height, int width,
                             int channels, int rows, int columns, int window, int stride, int padding,
                             int blocks_per_image, T* __restrict__ dx) {
    const int values_per_image = height * width * channels;
    const Place<N, 0> own(blocks_per_image, values_per_image, channels);
    if (!own.writes) return;
    const int pixel = own.at / channels, y = pixel / width + padding, x = pixel % width + padding;
    const int last_row = min(rows - 1, y / stride), last_column = min(columns - 1, x / stride);
    const i64 image = i64(own.n) * rows * columns * channels + own.channel;

    Pack<float, N> total = {};
    for (int row = last_row; row >= 0 && y - row * stride < window; row--) {
        for (int column = last_column; column >= 0 && x - column * stride < window; column--) {
            const i64 at = image + (row * columns + column) * channels;
            const int place = (y - row * stride) * window + x - column * stride;
            const auto gradient = load<N>(d_maxima + at);
            Pack<u8, N> winners;
            copy<u8, N>(places + at, &winners);
            UNROLL for (int c = 0; c < N; c++) total[c] += winners[c] == place ? gradient[c] : 0;
        }
    }
    store(dx + i64(own.n) * values_per_image + own.at, total);
}

// With neither pool nor LRN, the output itself says where the gradient passes, so nothing else is kept.
template <class T, int N>
KERNEL bias_relu(const T* __restrict__ x, const float* __restrict__ bias, int channels, i64 count, T* __restrict__ y) {
    const i64 at = thread_number() * N;
    if (at < count) store(y + at, activate(load<N>(x + at), bias + at % channels));
}

template <class T, int N>
KERNEL bias_relu_backward(const T* __restrict__ dy, const T* __restrict__ y, i64 count, T* __restrict__ dx) {
    const i64 at = thread_number() * N;
    if (at >= count) return;
    auto gradient = load<N>(dy + at);
    const auto output = load<N>(y + at);
    UNROLL for (int c = 0; c < N; c++) gradient[c] = output[c] == 0 ? 0 : gradient[c];
    store(dx + at, gradient);
}
