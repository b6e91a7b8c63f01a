// Gather, crop a box, resize it (bilinear), flip, RGB to BGR, subtract the mean, and write the result packed for conv1.
// As in crop_flip_normalise.cu, a thread writes 8 of a cell's 48 values, and L1 serves its loads of single bytes.

constexpr int CELL = 4, CELL_VALUES = CELL * CELL * 3, PACK = 8;

// The two old pixels around the centre of a new one, along an axis. Integers keep its place exact.
struct Neighbours {
    int first, second;
    float share;  // of the second

    INLINE Neighbours(int at, int length, int size) {
        const int place = max((2 * at + 1) * length - size, 0);
        first = place / (2 * size), second = min(first + 1, length - 1);
        share = float(place - first * 2 * size) / (2 * size);
    }
    INLINE float blend(float a, float b) const { return a + (b - a) * share; }
};

// A row of `samples` is (picture, top, left, flipped, height, width).
template <class T>
KERNEL crop(const u8* __restrict__ pixels, const i64* __restrict__ samples, int height, int width, int size,
            float blue, float green, float red, int blocks_per_image, T* __restrict__ packed) {
    const int cells = (size + CELL - 1) / CELL, values_per_image = cells * cells * CELL_VALUES;
    const int n = blockIdx.x / blocks_per_image, at = (blockIdx.x % blocks_per_image * BLOCK + threadIdx.x) * PACK;
    if (at >= values_per_image) return;
    const i64* sample = samples + 6 * n;
    const u8* corner = pixels + ((sample[0] * height + sample[1]) * width + sample[2]) * 3;
    const int cell = at / CELL_VALUES, top = cell / cells * CELL, left = cell % cells * CELL;

    Pack<float, PACK> values;
    UNROLL for (int i = 0; i < PACK; i++) {
        const unsigned k = at % CELL_VALUES + i, colour = k % 3;
        const int y = top + k / (3 * CELL), x = left + k / 3 % CELL;
        values[i] = 0;
        if (y >= size || x >= size) continue;
        const Neighbours rows(y, sample[4], size), columns(sample[3] ? size - 1 - x : x, sample[5], size);
        const u8 *upper = corner + rows.first * width * 3, *lower = corner + rows.second * width * 3;
        const int a = 3 * columns.first + 2 - colour, b = 3 * columns.second + 2 - colour;
        const float level = columns.blend(rows.blend(upper[a], lower[a]), rows.blend(upper[b], lower[b]));
        values[i] = level - (colour == 0 ? blue : colour == 1 ? green : red);
    }
    store(packed + i64(n) * values_per_image + at, values);
}
