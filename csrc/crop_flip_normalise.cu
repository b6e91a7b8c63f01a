// Gather, crop, flip, RGB to BGR, subtract the mean, and write the result packed for conv1, in one pass.
// A thread writes 8 of a cell's 48 values, so stores are whole and in order. A crop starts at any byte, so the loads
// are single bytes, which L1 serves.

constexpr int CELL = 4, CELL_VALUES = CELL * CELL * 3, PACK = 8;

// A row of `samples` is (picture, top, left, flipped).
template <class T>
KERNEL crop(const u8* __restrict__ pixels, const i64* __restrict__ samples, int height, int width, int size,
            float blue, float green, float red, int blocks_per_image, T* __restrict__ packed) {
    const int cells = (size + CELL - 1) / CELL, values_per_image = cells * cells * CELL_VALUES;
    const int n = blockIdx.x / blocks_per_image, at = (blockIdx.x % blocks_per_image * BLOCK + threadIdx.x) * PACK;
    if (at >= values_per_image) return;
    const i64* sample = samples + 4 * n;
    const u8* corner = pixels + ((sample[0] * height + sample[1]) * width + sample[2]) * 3;
    const bool flipped = sample[3];
    const int cell = at / CELL_VALUES, top = cell / cells * CELL, left = cell % cells * CELL;

    Pack<float, PACK> values;
    UNROLL for (int i = 0; i < PACK; i++) {
        const unsigned k = at % CELL_VALUES + i, colour = k % 3;
        const int y = top + k / (3 * CELL), x = left + k / 3 % CELL;
        const float mean = colour == 0 ? blue : colour == 1 ? green : red;
        values[i] = y < size && x < size ? corner[(y * width + (flipped ? size - 1 - x : x)) * 3 + 2 - colour] - mean : 0;
    }
    store(packed + i64(n) * values_per_image + at, values);
}
