// Depthwise convolution of channels-last maps. x has `packs` Packs of channels, and y has `multiplier` times
// as many. A Pack is one channel unless that is 1. Weights are (taps, outputs).

// A thread for each Pack of y.
extern "C" __global__ void depthwise_forward(
    const Window window, const T* x, const T* W, T* y, int64 batch, int64 packs, int64 multiplier, int64 taps
) {
    Index rest = thread_index(), outputs = packs * multiplier, position[AXES], tap[AXES] = {};
    Index output = peel(rest, outputs), image = unravel(rest, window.small, position);
    if (image >= batch) return;

    Index input = output / Index(multiplier);
    PackSum sum;
    for (Index t = 0; t < taps; ++t, advance(tap, window.ksize)) {
        Index cell = cell_under(window, image, position, tap);
        Pack value = cell < 0 ? Pack::zeros() : Pack::at(x, cell * Index(packs) + input);
        sum.add(value, Pack::at(W, t * outputs + output));
    }
    sum.store(y, thread_index());
}

// A thread for each Pack of x.
extern "C" __global__ void depthwise_input_gradient(
    const Window window, const T* y, const T* W, T* x, int64 batch, int64 packs, int64 multiplier, int64
) {
    Index rest = thread_index(), outputs = packs * multiplier, place[AXES];
    Index first = peel(rest, packs) * Index(multiplier), image = unravel(rest, window.large, place);
    if (image >= batch) return;

    PackSum sum;
    for_windows_over(window, place, image, 0, [&](Index position, Index tap) {
        for (Index output = first; output < first + multiplier; ++output) {
            sum.add(Pack::at(y, position * outputs + output), Pack::at(W, tap * outputs + output));
        }
    });
    sum.store(x, thread_index());
}

// The positions are cut into runs. A thread adds up one run for one tap of a Pack of y, into `sums`, which
// is (runs, outputs, taps).
extern "C" __global__ void depthwise_weight_gradient(
    const Window window, const T* x, const T* y, Sum* sums, int64 runs, int64 batch, int64 packs,
    int64 multiplier, int64 taps
) {
    Index run = thread_index(), outputs = packs * multiplier, position[AXES], tap[AXES];
    Index output = peel(run, outputs), t = peel(run, taps), input = output / Index(multiplier);
    if (run >= runs) return;

    int64 rows = batch;
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) rows *= window.small[axis];
    Index row = rows * run / runs, end = rows * (run + 1) / runs,
          image = unravel(row, window.small, position);
    unravel(t, window.ksize, tap);
    PackSum sum;
    for (; row < end; ++row, image += advance(position, window.small)) {
        Index cell = cell_under(window, image, position, tap);
        Pack value = cell < 0 ? Pack::zeros() : Pack::at(x, cell * Index(packs) + input);
        sum.add(value, Pack::at(y, row * outputs + output));
    }
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) sums[((run * outputs + output) * WIDTH + k) * taps + t] = sum.values[k];
}
