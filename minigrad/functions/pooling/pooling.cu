// Max pooling of channels-last maps, with a thread for each value written. A winner is a flat index into
// one image's spatial axes, or -1 for a window that lies wholly in the padding.

extern "C" __global__ void max_pool(
    const Window window, const T* x, T* y, int64* winners, int64 batch, int64 channels
) {
    Index flat = thread_index(), position[AXES];
    Index c = peel(flat, channels), image = unravel(flat, window.small, position);
    if (image >= batch) return;

    int64 height = window.large[0], width = window.large[1];
    int64 top = position[0] * window.stride[0] - window.before[0];
    int64 left = position[1] * window.stride[1] - window.before[1];
    Sum best = __int_as_float(0xff800000);  // -inf
    int64 winner = -1;
    for (int64 row = max(top, 0LL); row < min(top + window.ksize[0], height); ++row) {
        for (int64 column = max(left, 0LL); column < min(left + window.ksize[1], width); ++column) {
            int64 cell = row * width + column;
            Sum value = Sum(x[(image * height * width + cell) * channels + c]);
            if (winner < 0 || beats(value, best)) {
                best = value;
                winner = cell;
            }
        }
    }
    y[thread_index()] = T(best);
    winners[thread_index()] = winner;
}

// Each cell asks the windows over it whether it won, which needs no atomics.
extern "C" __global__ void scatter(
    const Window window, const T* y, const int64* winners, T* x, int64 batch, int64 channels
) {
    Index flat = thread_index(), place[AXES];
    Index c = peel(flat, channels), image = unravel(flat, window.large, place);
    if (image >= batch) return;

    int64 cell = place[0] * window.large[1] + place[1];
    Sum total = 0;
    for_windows_over(window, place, image, 0, [&](Index position, Index) {
        if (winners[position * channels + c] == cell) total += Sum(y[position * channels + c]);
    });
    x[thread_index()] = T(total);
}
