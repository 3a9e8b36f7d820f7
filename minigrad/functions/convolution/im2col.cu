// Between a channels-last map and a chunk of its im2col matrix, (groups, rows, taps, channels), whose
// rows are the positions from `first_row` on. A thread moves a Pack of channels, and `packs` counts those
// in one group. With `taps_last`, a Pack is one channel, and the matrix is (groups, rows, channels, taps).

extern "C" __global__ void im2col(
    const Window window, const T* map, T* patches, int64 groups, int64 first_row, int64 rows, int64 packs,
    int64 taps_last
) {
    Index group = thread_index(), tap[AXES], position[AXES];
    Index pack = taps_last ? 0 : peel(group, packs);
    group = unravel(group, window.ksize, tap);
    if (taps_last) pack = peel(group, packs);
    Index row = peel(group, rows);
    if (group >= groups) return;

    Index image = unravel(Index(first_row) + row, window.small, position);
    Index cell = cell_under(window, image, position, tap);
    Pack value = cell < 0 ? Pack::zeros() : Pack::at(map, (cell * groups + group) * packs + pack);
    value.store(patches, thread_index());
}

// The transpose of `im2col`. Each cell in [first_cell, end_cell) gathers its own taps, so there are no
// atomics. Cells below `fresh_cell` hold sums of earlier chunks, and the others start from 0.
extern "C" __global__ void col2im(
    const Window window, const T* patches, T* map, int64 groups, int64 first_row, int64 rows, int64 taps,
    int64 packs, int64 taps_last, int64 first_cell, int64 fresh_cell, int64 end_cell
) {
    Index cell = thread_index(), place[AXES];
    Index pack = peel(cell, packs), group = peel(cell, groups);
    cell += Index(first_cell);
    if (cell >= end_cell) return;

    int64 target = (cell * groups + group) * packs + pack;
    PackSum sum;
    if (cell < fresh_cell) sum.add(Pack::at(map, target));
    Index image = unravel(cell, window.large, place);
    for_windows_over(window, place, image, 0, [&](Index position, Index tap) {
        int64 row = position - first_row;
        if (row >= 0 && row < rows) {
            int64 within = taps_last ? pack * taps + tap : tap * packs + pack;
            sum.add(Pack::at(patches, (group * rows + row) * taps * packs + within));
        }
    });
    sum.store(map, target);
}
