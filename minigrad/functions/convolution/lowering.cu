// Between a channels-last map and a chunk of its lowered matrix, (groups, rows, taps, channels), whose
// rows are the positions from `first_row` on. A thread moves a Pack of channels, and `packs` counts those
// in one group. With `taps_last`, a Pack is one channel, and the matrix is (groups, rows, channels, taps).
struct alignas(sizeof(T) * WIDTH) Pack {
    T values[WIDTH];
};

extern "C" __global__ void lower(
    const Window window, const T* map, T* lowered, int64 groups, int64 first_row, int64 rows, int64 packs,
    int64 taps_last
) {
    Index group = thread_index(), tap[AXES], position[AXES];
    Index pack = taps_last ? 0 : peel(group, packs);
    group = unravel(group, window.ksize, tap);
    if (taps_last) pack = peel(group, packs);
    Index row = peel(group, rows);
    if (group >= groups) return;

    int64 cell = unravel(Index(first_row) + row, window.small, position);
    bool inside = true;
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) {
        Index place = position[axis] * Index(window.stride[axis]) + tap[axis] * Index(window.dilate[axis]) -
                      Index(window.before[axis]);
        inside &= place >= 0 && place < window.large[axis];
        cell = cell * window.large[axis] + (inside ? place : 0);
    }
    Pack value;
    if (inside) {
        value = reinterpret_cast<const Pack*>(map)[(cell * groups + group) * packs + pack];
    } else {
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) value.values[k] = T(0.0f);
    }
    reinterpret_cast<Pack*>(lowered)[thread_index()] = value;
}

// The transpose of `lower`. Each cell in [first_cell, end_cell) gathers its own taps, so there are no
// atomics. Cells below `fresh_cell` hold sums of earlier chunks, and the others start from the bias.
extern "C" __global__ void lift(
    const Window window, const T* lowered, const T* bias, T* map, int64 groups, int64 first_row, int64 rows,
    int64 taps, int64 packs, int64 taps_last, int64 first_cell, int64 fresh_cell, int64 end_cell
) {
    Index cell = thread_index(), place[AXES];
    Index pack = peel(cell, packs), group = peel(cell, groups);
    cell += Index(first_cell);
    if (cell >= end_cell) return;

    Pack* target = reinterpret_cast<Pack*>(map) + (cell * groups + group) * packs + pack;
    Sum sums[WIDTH] = {};
    auto add = [&](Pack term) {
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) sums[k] += Sum(term.values[k]);
    };
    if (cell < fresh_cell) {
        add(*target);
    } else if (bias) {
        add(reinterpret_cast<const Pack*>(bias)[group * packs + pack]);
    }
    Index image = unravel(cell, window.large, place);
    for_windows_over(window, place, image, 0, [&](Index position, Index tap) {
        int64 row = position - first_row;
        if (row >= 0 && row < rows) {
            int64 within = taps_last ? pack * taps + tap : tap * packs + pack;
            add(reinterpret_cast<const Pack*>(lowered)[(group * rows + row) * taps * packs + within]);
        }
    });
    Pack result;
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) result.values[k] = T(sums[k]);
    *target = result;
}
