// Builds the Tables of all boxes, from their rule or from given entries.

__device__ void store(int* place, const Span& span) { *reinterpret_cast<Span*>(place) = span; }

template <class Visit>
__device__ void for_terms(const Given& given, const Side& side, int64 box, int axis, int bin, Visit visit) {
    if (given.length[axis]) {
        given.for_entries(axis, box * side.bins + bin, visit);
    } else {
        side.for_weights(bin, visit);
    }
}

// A warp for each axis of each box, and a lane for each bin.
extern "C" __global__ void build_weights(
    const __grid_constant__ Regions regions, const double* boxes, const int64* images, const int64* levels,
    const __grid_constant__ Given given, int* spans, Sum* weights
) {
    Index box = warp_index();
    int axis = peel(box, AXES);
    if (box >= regions.boxes) return;
    Tables<int, Sum> tables(regions, spans, weights, box);
    Side side(regions, boxes, images, levels, box, axis);

    Span footprint = {side.size, 0, 0, 0};
    for (int bin = lane_index(); bin < side.bins; bin += WARP) {
        // Neighbouring bins share three cells at most, so these shifts keep their slots apart.
        Span span = {side.size, 0, 3 * (side.width < 0 ? side.bins - 1 - bin : bin), 0};
        for_terms(given, side, box, axis, bin, [&](int cell, double) {
            span.first = min(span.first, cell);
            span.end = max(span.end, cell + 1);
        });
        for (int cell = span.first; cell < span.end; ++cell) tables.weight(axis, span, cell) = 0;
        for_terms(given, side, box, axis, bin, [&](int cell, double weight) {
            tables.weight(axis, span, cell) += Sum(weight);
        });
        store(tables.place(axis, bin), span);
        footprint.first = min(footprint.first, span.first);
        footprint.end = max(footprint.end, span.end);
    }
    footprint.first = warp_reduce(footprint.first, [](int a, int b) { return min(a, b); });
    footprint.end = warp_reduce(footprint.end, [](int a, int b) { return max(a, b); });
    if (lane_index() == 0) store(tables.place(axis, regions.max_bins), footprint);
}
