// Window of _windows.py, for AXES spatial axes. Maps are channels-last, and a *cell* of the large map or a
// *position* of the small one is a flat index over the batch and those axes.
struct Window {
    int64 large[AXES], small[AXES], ksize[AXES], stride[AXES], dilate[AXES], before[AXES];
};

// Splits a cell or a position into its coordinates, and returns its image.
__device__ inline Index unravel(Index flat, const int64 (&size)[AXES], Index (&coordinates)[AXES]) {
#pragma unroll
    for (int axis = AXES - 1; axis >= 0; --axis) coordinates[axis] = peel(flat, size[axis]);
    return flat;
}

// Increments coordinates in C order. Returns whether they wrapped to all zeros.
__device__ inline bool advance(Index (&coordinates)[AXES], const int64 (&size)[AXES]) {
#pragma unroll
    for (int axis = AXES - 1; axis >= 0; --axis) {
        if (++coordinates[axis] < size[axis]) return false;
        coordinates[axis] = 0;
    }
    return true;
}

// The cell that a tap of a position meets, or -1 in the padding.
__device__ inline Index cell_under(
    const Window& window, Index image, const Index (&position)[AXES], const Index (&tap)[AXES]
) {
    Index cell = image;
    bool inside = true;
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) {
        Index place = position[axis] * Index(window.stride[axis]) + tap[axis] * Index(window.dilate[axis]) -
                      Index(window.before[axis]);
        inside &= place >= 0 && place < Index(window.large[axis]);
        cell = cell * Index(window.large[axis]) + (inside ? place : 0);
    }
    return inside ? cell : -1;
}

using Tap = unsigned long long;

// Calls visit(position, tap) for each tap of each window that meets the cell at `place`. Begin with
// its image for `position` and 0 for `tap`, which is unsigned because it wraps in a huge pooling window.
template <int AXIS = 0, class Visit>
__device__ void for_windows_over(
    const Window& window, const Index (&place)[AXES], Index position, Tap tap, Visit visit
) {
    if constexpr (AXIS == AXES) {
        visit(position, tap);
    } else {
        Index ksize = window.ksize[AXIS], stride = window.stride[AXIS], small = window.small[AXIS];
        Index dilate = window.dilate[AXIS], start = place[AXIS] + Index(window.before[AXIS]);
        for (Index t = 0; t < ksize && start >= 0;) {
            Index i = min(start / stride, small - 1), over = start - i * stride;
            if (over == 0) {
                for_windows_over<AXIS + 1>(window, place, position * small + i, tap * ksize + t, visit);
            }
            // A window may be far larger than the map, so jump to the next tap that can reach position i.
            Index skip = over > dilate ? (over - 1) / dilate + 1 : 1;
            t += skip;
            start -= skip * dilate;
        }
    }
}
