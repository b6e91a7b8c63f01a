// The rows nearest to each query by KL, as a matrix product with the top-k fused in: no distance is ever stored.
//
// A warp takes 8 queries and a stripe of rows, 4 to a lane at a time, so 3 loads feed 32 multiply-adds. Each query's
// best so far lie sorted across the warp's lanes. Few scores beat the k-th, and those are inserted by shuffles.

constexpr int QUERIES = 8, ROWS_PER_LANE = 4;
constexpr i64 NO_KEY = 0x7fffffffffffffff;

// Floats sort as integers once a negative one's other bits are flipped. Flipping them again undoes it.
INLINE int sortable(int bits) { return bits ^ (bits >> 31 & 0x7fffffff); }

// Keys sort by score and then by row, so ties go to the lower row.
INLINE i64 key_of(float score, int row) { return sortable(__float_as_uint(score)) * (1LL << 32) + row; }
INLINE float score_of(i64 key) { return __uint_as_float(sortable(key >> 32)); }

// A score is offsets[row] + the sum over topics of weights[topic, query] * table[topic, row]. Only keys above a query's
// `floors` count, so a k over 32 takes several passes. Queries and rows are padded to whole tiles.
// `best` is [queries, stripes, k].
KERNEL scan(const float* __restrict__ weights, const float* __restrict__ table, const float* __restrict__ offsets,
            const i64* __restrict__ floors, int queries, int rows, int topics, int stripes, int rows_per_stripe, int k,
            i64* __restrict__ best) {
    // Neighbouring warps take the same stripe, so that they share its rows in cache.
    const int lane = threadIdx.x % WARP, warp = thread_number() / WARP, groups = queries / QUERIES;
    const int stripe = warp / groups, first_query = warp % groups * QUERIES;
    if (stripe >= stripes) return;

    i64 kept[QUERIES];
    float worst[QUERIES];  // NaN, which no score exceeds, until k are kept
    UNROLL for (int q = 0; q < QUERIES; q++) kept[q] = NO_KEY, worst[q] = score_of(NO_KEY);

    const int start = stripe * rows_per_stripe, end = min(start + rows_per_stripe, rows);
    for (int row = start + lane * ROWS_PER_LANE; row < end; row += WARP * ROWS_PER_LANE) {
        Pack<float, ROWS_PER_LANE> scores[QUERIES];
        const auto own_terms = load<ROWS_PER_LANE>(offsets + row);
        UNROLL for (int q = 0; q < QUERIES; q++) scores[q] = own_terms;
        _Pragma("unroll 4") for (int topic = 0; topic < topics; topic++) {
            const auto values = load<ROWS_PER_LANE>(table + i64(topic) * rows + row);
            const auto weight = load<QUERIES>(weights + i64(topic) * queries + first_query);
            UNROLL for (int q = 0; q < QUERIES; q++) {
                UNROLL for (int r = 0; r < ROWS_PER_LANE; r++) scores[q][r] = fmaf(weight[q], values[r], scores[q][r]);
            }
        }

        UNROLL for (int q = 0; q < QUERIES; q++) {
            const float lowest = fminf(fminf(scores[q][0], scores[q][1]), fminf(scores[q][2], scores[q][3]));
            if (!__ballot_sync(ALL_LANES, !(lowest >= worst[q]))) continue;  // a later row loses a tie
            const i64 floor = floors[first_query + q];
            UNROLL for (int r = 0; r < ROWS_PER_LANE; r++) {
                const i64 key = key_of(scores[q][r], row + r);
                bool offers = key > floor;
                while (const unsigned lanes = __ballot_sync(ALL_LANES, offers && !(scores[q][r] > worst[q]))) {
                    const int first = __ffs(lanes) - 1;
                    const i64 entrant = __shfl_sync(ALL_LANES, key, first);
                    const i64 before = __shfl_up_sync(ALL_LANES, kept[q], 1);
                    if (entrant < kept[q]) kept[q] = lane > 0 && entrant < before ? before : entrant;
                    worst[q] = __shfl_sync(ALL_LANES, score_of(kept[q]), k - 1);
                    offers &= lane != first;
                }
            }
        }
    }
    UNROLL for (int q = 0; q < QUERIES; q++) {
        if (lane < k) best[(i64(first_query + q) * stripes + stripe) * k + lane] = kept[q];
    }
}
