// The sums of undilated windows of channels-last maps, and their transpose, with a thread for each Pack
// written. Both divide by `count`.

// The sum of the cells on the map that the window at `position` covers. Begin with its image for `cell`.
template <int AXIS = 0>
__device__ PackSum
covered(const Window& window, const Index (&position)[AXES], int64 cell, const T* x, int64 packs) {
    PackSum total;
    if constexpr (AXIS == AXES) {
        total.add(Pack::at(x, cell * packs));
    } else {
        int64 start = position[AXIS] * window.stride[AXIS] - window.before[AXIS], size = window.large[AXIS];
        for (int64 i = max(start, 0LL); i < min(start + window.ksize[AXIS], size); ++i) {
            total.add(covered<AXIS + 1>(window, position, cell * size + i, x, packs));
        }
    }
    return total;
}

__device__ void store_divided(PackSum total, double count, T* array) {
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) total.values[k] /= Sum(count);
    total.store(array, thread_index());
}

extern "C" __global__ void sum_windows(
    const Window window, const T* x, T* y, int64 batch, int64 packs, double count
) {
    Index flat = thread_index(), position[AXES];
    Index pack = peel(flat, packs), image = unravel(flat, window.small, position);
    if (image >= batch) return;
    store_divided(covered(window, position, image, x + pack * WIDTH, packs), count, y);
}

extern "C" __global__ void sum_windows_adjoint(
    const Window window, const T* y, T* x, int64 batch, int64 packs, double count
) {
    Index flat = thread_index(), place[AXES];
    Index pack = peel(flat, packs), image = unravel(flat, window.large, place);
    if (image >= batch) return;
    PackSum total;
    for_windows_over(window, place, image, 0, [&](Index position, Tap) {
        total.add(Pack::at(y, position * packs + pack));
    });
    store_divided(total, count, x);
}
