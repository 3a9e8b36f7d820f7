// The gradient of sum(y * pool(maps)) in the given weights of one axis.

struct Entry {
    int axis, bin, cell;
};

// This lane's share of the sum over all the other axes. Begin with the box for `row`, the image for `cell`
// and 1 for `weight`.
template <int AXIS = 0>
__device__ double over_other_axes(
    const Regions& regions, const Given& given, const T* map, const T* y, int64 box, int level,
    const Entry& entry, int64 row, int64 cell, double weight
) {
    double total = 0;
    if constexpr (AXIS == AXES) {
        Sum product = 0;
        for (int64 c = lane_index(); c < regions.channels; c += WARP) {
            product += Sum(y[row * regions.channels + c]) * Sum(map[cell * regions.channels + c]);
        }
        total = weight * product;
    } else {
        int64 bins = regions.bins[AXIS], size = regions.size[level][AXIS];
        auto add = [&](int bin, int k, double share) {
            total += over_other_axes<AXIS + 1>(
                regions, given, map, y, box, level, entry, row * bins + bin, cell * size + k, weight * share
            );
        };
        if (AXIS == entry.axis) {
            add(entry.bin, entry.cell, 1);
        } else {
            for (int bin = 0; bin < bins; ++bin) {
                given.for_entries(AXIS, box * bins + bin, [&](int k, double share) { add(bin, k, share); });
            }
        }
    }
    return total;
}

// A warp for each entry of each bin of each box.
extern "C" __global__ void weight_gradient(
    const __grid_constant__ Regions regions, const int64* images, const int64* levels,
    const __grid_constant__ Given given, const Maps<const T> maps, const T* y, int64 axis, double* gradient
) {
    Index box = warp_index() / Index(given.length[axis]);
    int bin = peel(box, regions.bins[axis]);
    if (box >= regions.boxes) return;
    Entry entry = {int(axis), bin, int(given.cells[axis][warp_index()])};
    double total = 0;
    if (entry.cell >= 0) {
        int level = levels[box];
        total = warp_sum(
            over_other_axes(regions, given, maps.of(level), y, box, level, entry, box, images[box], 1)
        );
    }
    if (lane_index() == 0) gradient[warp_index()] = total;
}
