// Max pooling of channels-last maps, with a thread for each Pack written. A winner is a flat index into
// one image's spatial axes, or -1 for a window that lies wholly in the padding.

extern "C" __global__ void max_pool(
    const Window window, const T* x, T* y, int64* winners, int64 batch, int64 packs
) {
    Index flat = thread_index(), position[AXES];
    Index pack = peel(flat, packs), image = unravel(flat, window.small, position);
    if (image >= batch) return;

    int64 height = window.large[0], width = window.large[1];
    int64 top = position[0] * window.stride[0] - window.before[0];
    int64 left = position[1] * window.stride[1] - window.before[1];
    PackSum best;
    int64 winner[WIDTH];
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) {
        best.values[k] = __int_as_float(0xff800000);  // -inf
        winner[k] = -1;
    }
    for (int64 row = max(top, 0LL); row < min(top + window.ksize[0], height); ++row) {
        for (int64 column = max(left, 0LL); column < min(left + window.ksize[1], width); ++column) {
            int64 cell = row * width + column;
            Pack read = Pack::at(x, (image * height * width + cell) * packs + pack);
#pragma unroll
            for (int k = 0; k < WIDTH; ++k) {
                if (winner[k] < 0 || beats(Sum(read.values[k]), best.values[k])) {
                    best.values[k] = Sum(read.values[k]);
                    winner[k] = cell;
                }
            }
        }
    }
    best.store(y, thread_index());
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) winners[thread_index() * WIDTH + k] = winner[k];
}

// Each cell checks whether it is the winner of each window over it, which needs no atomics.
extern "C" __global__ void scatter(
    const Window window, const T* y, const int64* winners, T* x, int64 batch, int64 packs
) {
    Index flat = thread_index(), place[AXES];
    Index pack = peel(flat, packs), image = unravel(flat, window.large, place);
    if (image >= batch) return;

    int64 cell = place[0] * window.large[1] + place[1];
    PackSum total;
    for_windows_over(window, place, image, 0, [&](Index position, Index) {
        int64 i = position * packs + pack;
        Pack read = Pack::at(y, i);
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) {
            total.values[k] += winners[i * WIDTH + k] == cell ? Sum(read.values[k]) : Sum(0);
        }
    });
    total.store(x, thread_index());
}
