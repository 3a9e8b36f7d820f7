// What every kernel may use. launch.py defines these first:
//   T      the type that arrays are stored in
//   Sum    the type to compute in: T, or float if T is __half
//   Index  int, or long long if the arrays are large
//   WARP, BLOCK and the source's own constants

using int64 = long long;

constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr int WARPS = BLOCK / WARP;

__device__ inline Index thread_index() { return Index(blockIdx.x) * BLOCK + Index(threadIdx.x); }
__device__ inline Index warp_index() { return Index(blockIdx.x) * WARPS + Index(threadIdx.x / WARP); }
__device__ inline int lane_index() { return threadIdx.x % WARP; }

// Returns flat % size, the innermost coordinate, and leaves flat / size in `flat`.
__device__ inline Index peel(Index& flat, int64 size) {
    Index rest = flat / Index(size), coordinate = flat - rest * Index(size);
    flat = rest;
    return coordinate;
}

// Whether `value` replaces `best` in a maximum. NaN is greatest, and of equal values the first stays.
__device__ inline bool beats(Sum value, Sum best) { return value > best || (value != value && best == best); }

// Every lane of the warp must call these, and every lane gets the result.
template <class Value, class Join>
__device__ Value warp_reduce(Value value, Join join) {
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        value = join(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

__device__ inline double warp_sum(double value) {
    return warp_reduce(value, [](double a, double b) { return a + b; });
}
