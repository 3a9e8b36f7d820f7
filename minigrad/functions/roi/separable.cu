// Pooling by per-axis weights, and its adjoint. A warp works on one bin or one cell at a time, with its
// lanes across the channels: values are read coalesced, and weights once for the whole warp. A zero weight
// is skipped, which avoids 0 * NaN.

using Box = Tables<const int, const Sum>;

struct Sums : Channels {
    Sum values[WIDTH] = {};

    __device__ Sums(Index& work, int64 channels) : Channels(work, channels) {}

    __device__ void add(const T* array, int64 row, Sum weight) {
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) values[k] += weight * Sum(array[row * count + clamped(k)]);
    }
};

// Adds the cells of a bin. Begin with the image for `cell` and 1 for `weight`.
template <int AXIS = 0>
__device__ void add_cells(
    Sums& sums, const T* map, const int (&size)[AXES], const Box& box, const Span (&spans)[AXES], int64 cell,
    Sum weight
) {
    if constexpr (AXIS == AXES) {
        sums.add(map, cell, weight);
    } else {
        for (int k = spans[AXIS].first; k < spans[AXIS].end; ++k) {
            Sum share = box.weight(AXIS, spans[AXIS], k);
            if (share != 0)
                add_cells<AXIS + 1>(sums, map, size, box, spans, cell * size[AXIS] + k, weight * share);
        }
    }
}

// A warp for each chunk of each bin of each box.
extern "C" __global__ void pool(
    const __grid_constant__ Regions regions, const int64* images, const int64* levels, const int* all_spans,
    const Sum* weights, const Maps<const T> maps, T* y
) {
    Index work = warp_index(), bin[AXES];
    Sums sums(work, regions.channels);
    int64 row = work;
#pragma unroll
    for (int axis = AXES - 1; axis >= 0; --axis) bin[axis] = peel(work, regions.bins[axis]);
    if (work >= regions.boxes) return;

    Box box(regions, all_spans, weights, work);
    int level = max(levels[work], 0LL), size[AXES];
    Span spans[AXES];
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) {
        size[axis] = regions.size[level][axis];
        spans[axis] = box.span(axis, bin[axis]);
    }
    add_cells(sums, maps.of(level), size, box, spans, images[work], 1);
    sums.each([&](int64 c, int k) { y[row * regions.channels + c] = T(sums.values[k]); });
}

// The bins of one box that cover the cell at `place`. All lanes of the warp must call it: each tests a bin.
struct CoveringBins {
    int first[AXES], end[AXES];

    __device__ CoveringBins(const Regions& regions, const Box& box, const int (&place)[AXES]) {
#pragma unroll
        for (int axis = 0; axis < AXES; ++axis) {
            first[axis] = regions.bins[axis];
            end[axis] = 0;
            for (int start = 0; start < regions.bins[axis]; start += WARP) {
                int bin = start + lane_index();
                bool holds = bin < regions.bins[axis] && box.span(axis, bin).holds(place[axis]);
                if (unsigned lanes = __ballot_sync(ALL_LANES, holds)) {
                    first[axis] = min(first[axis], start + __ffs(lanes) - 1);
                    end[axis] = start + WARP - __clz(lanes);
                }
            }
        }
    }
};

// Adds those bins, and says whether any has a weight. Begin with the box's number for `row` and 1 for
// `weight`.
template <int AXIS = 0>
__device__ bool add_bins(
    Sums& sums, const T* y, const Regions& regions, const Box& box, const int (&place)[AXES],
    const CoveringBins& covering, int64 row, Sum weight
) {
    bool any = AXIS == AXES;
    if constexpr (AXIS == AXES) {
        sums.add(y, row, weight);
    } else {
        for (int bin = covering.first[AXIS]; bin < covering.end[AXIS]; ++bin) {
            Span span = box.span(AXIS, bin);
            Sum share = span.holds(place[AXIS]) ? box.weight(AXIS, span, place[AXIS]) : 0;
            if (share == 0) continue;
            int64 inner = row * regions.bins[AXIS] + bin;
            any |= add_bins<AXIS + 1>(sums, y, regions, box, place, covering, inner, weight * share);
        }
    }
    return any;
}

// `warps_per_box` warps share the footprint of each chunk of each box. They sum over the bins first, which
// leaves one atomic for each cell and channel. The maps start as zeros.
extern "C" __global__ void adjoint_by_box(
    const __grid_constant__ Regions regions, const int64* images, const int64* levels, const int* spans,
    const Sum* weights, const T* y, const Maps<Sum> maps, int64 warps_per_box
) {
    Index work = warp_index();
    Sums sums(work, regions.channels);
    Index warp = peel(work, warps_per_box), cells = 1;
    if (work >= regions.boxes) return;

    Box box(regions, spans, weights, work);
    Span footprint[AXES];
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) {
        footprint[axis] = box.footprint(axis);
        cells *= max(footprint[axis].end - footprint[axis].first, 0);
    }
    for (Index i = warp; i < cells; i += Index(warps_per_box)) {
        int place[AXES];
        Index rest = i;
#pragma unroll
        for (int axis = AXES - 1; axis >= 0; --axis) {
            place[axis] = footprint[axis].first + peel(rest, footprint[axis].end - footprint[axis].first);
        }
        if (!add_bins(sums, y, regions, box, place, CoveringBins(regions, box, place), work, 1)) continue;
        int64 level = levels[work], cell = images[work];
#pragma unroll
        for (int axis = 0; axis < AXES; ++axis) cell = cell * regions.size[level][axis] + place[axis];
        sums.each([&](int64 c, int k) {
            atomicAdd(maps.of(level) + cell * regions.channels + c, sums.values[k]);
            sums.values[k] = 0;
        });
    }
}

// With no atomics: a warp for each chunk of each cell of each map adds the boxes over it, in order.
// `order` lists the boxes by level and image, and `starts` says where each of those pairs begins in it.
extern "C" __global__ void adjoint_by_cell(
    const __grid_constant__ Regions regions, const int64* order, const int64* starts, const int* spans,
    const Sum* weights, const T* y, const Maps<Sum> maps
) {
    Index cell = warp_index();
    Sums sums(cell, regions.channels);
    int level = 0, place[AXES];
    for (;; ++level) {
        if (level == LEVELS) return;
        Index cells = regions.batch;
#pragma unroll
        for (int axis = 0; axis < AXES; ++axis) cells *= Index(regions.size[level][axis]);
        if (cell < cells) break;
        cell -= cells;
    }
    Index image = cell;
#pragma unroll
    for (int axis = AXES - 1; axis >= 0; --axis) place[axis] = peel(image, regions.size[level][axis]);

    const int64* range = starts + level * regions.batch + image;
    for (int64 first = range[0]; first < range[1]; first += WARP) {
        // Each lane tests one box, and then all lanes work on each box that was hit.
        bool hit = first + lane_index() < range[1];
        if (hit) {
            Box box(regions, spans, weights, order[first + lane_index()]);
#pragma unroll
            for (int axis = 0; axis < AXES; ++axis) hit &= box.footprint(axis).holds(place[axis]);
        }
        for (unsigned hits = __ballot_sync(ALL_LANES, hit); hits; hits &= hits - 1) {
            int64 number = order[first + __ffs(hits) - 1];
            Box box(regions, spans, weights, number);
            add_bins(sums, y, regions, box, place, CoveringBins(regions, box, place), number, 1);
        }
    }
    sums.each([&](int64 c, int k) { maps.of(level)[cell * regions.channels + c] = sums.values[k]; });
}
