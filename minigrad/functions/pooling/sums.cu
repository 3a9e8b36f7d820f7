// The sums of undilated windows of channels-last maps, and their transpose, with a thread for each value
// written. Both divide by `count`.

// The sum of the cells on the map that the window at `position` covers. Begin with its image for `cell`.
template <int AXIS = 0>
__device__ Sum
covered(const Window& window, const Index (&position)[AXES], int64 cell, const T* x, int64 channels) {
    if constexpr (AXIS == AXES) {
        return Sum(x[cell * channels]);
    } else {
        int64 start = position[AXIS] * window.stride[AXIS] - window.before[AXIS], size = window.large[AXIS];
        Sum total = 0;
        for (int64 i = max(start, 0LL); i < min(start + window.ksize[AXIS], size); ++i) {
            total += covered<AXIS + 1>(window, position, cell * size + i, x, channels);
        }
        return total;
    }
}

extern "C" __global__ void sum_windows(
    const Window window, const T* x, T* y, int64 batch, int64 channels, double count
) {
    Index flat = thread_index(), position[AXES];
    Index c = peel(flat, channels), image = unravel(flat, window.small, position);
    if (image >= batch) return;
    y[thread_index()] = T(covered(window, position, image, x + c, channels) / Sum(count));
}

extern "C" __global__ void spread_windows(
    const Window window, const T* y, T* x, int64 batch, int64 channels, double count
) {
    Index flat = thread_index(), place[AXES];
    Index c = peel(flat, channels), image = unravel(flat, window.large, place);
    if (image >= batch) return;
    Sum total = 0;
    for_windows_over(window, place, image, 0, [&](Index position, Tap) {
        total += Sum(y[position * channels + c]);
    });
    x[thread_index()] = T(total / Sum(count));
}
