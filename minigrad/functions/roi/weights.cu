// From boxes to weights, in float64. It is compiled without fused multiply-adds and follows geometry.py
// operation by operation, so that a sample falls on the same side of an edge as on the CPU.

constexpr double FAR = 1e150;

// Calls visit(cell, weight) for both neighbours of each live sample of one bin.
template <class Visit>
__device__ void for_samples(double edge, double width, int size, int64 ratio, Visit visit) {
    double samples = ratio ? double(ratio) : max(ceil(width), 0.0), divisor = max(samples, 1.0);
    double skipped = 0, tries = samples;
    if (!ratio) {
        // A huge box has any number of samples, but they are over half a cell apart.
        if (samples > 2) skipped = max(floor((-1 - edge) * samples / max(width, 1.0)) - 1, 0.0);
        tries = min(samples, 2.0 * size + 6);
    }
    for (double i = 0; i < tries && skipped + i < samples; ++i) {
        double place = edge + (skipped + i + 0.5) * width / divisor;
        if (place < -1 || place > size) continue;
        place = min(max(place, 0.0), size - 1.0);
        int low = int(place);
        double fraction = place - low;
        visit(low, (1 - fraction) / divisor);
        if (fraction > 0) visit(low + 1, fraction / divisor);
    }
}

__device__ void store(int* place, const Span& span) { *reinterpret_cast<Span*>(place) = span; }

// A warp for each axis of each box, and a lane for each bin.
extern "C" __global__ void build_weights(
    const Regions regions, const double* boxes, const int64* images, const int64* levels, int* spans,
    Sum* weights
) {
    Index box = warp_index();
    int axis = peel(box, AXES);
    if (box >= regions.boxes) return;
    Tables<int, Sum> tables(regions, spans, weights, box);

    // With check_values off, bad rows get this far. They are pooled from nowhere.
    const double* corners = boxes + int64(box) * 2 * AXES;
    bool usable = images[box] >= 0 && levels[box] >= 0;
    for (int i = 0; i < 2 * AXES; ++i) usable &= bool(isfinite(corners[i]));
    int level = usable ? levels[box] : 0, size = regions.size[level][axis], bins = regions.bins[axis];
    double scale = regions.scale[level];
    auto on_map = [&](double corner) {
        return min(max(corner, -FAR / scale), FAR / scale) * scale - 0.5 * regions.aligned;
    };
    double start = on_map(corners[axis]), length = on_map(corners[AXES + axis]) - start;
    double width = (regions.aligned ? length : max(length, 1.0)) / bins;

    Span footprint = {size, 0, 0, 0};
    for (int bin = lane_index(); bin < bins; bin += WARP) {
        // Neighbouring bins share three cells at most, so these shifts keep their slots apart.
        Span span = {size, 0, 3 * (width < 0 ? bins - 1 - bin : bin), 0};
        if (usable) {
            double edge = start + bin * width;
            for_samples(edge, width, size, regions.ratio[axis], [&](int cell, double) {
                span.first = min(span.first, cell);
                span.end = max(span.end, cell + 1);
            });
            for (int cell = span.first; cell < span.end; ++cell) tables.weight(axis, span, cell) = 0;
            for_samples(edge, width, size, regions.ratio[axis], [&](int cell, double weight) {
                tables.weight(axis, span, cell) += Sum(weight);
            });
        }
        store(tables.place(axis, bin), span);
        footprint.first = min(footprint.first, span.first);
        footprint.end = max(footprint.end, span.end);
    }
    footprint.first = warp_reduce(footprint.first, [](int a, int b) { return min(a, b); });
    footprint.end = warp_reduce(footprint.end, [](int a, int b) { return max(a, b); });
    if (lane_index() == 0) store(tables.place(axis, regions.most_bins), footprint);
}
