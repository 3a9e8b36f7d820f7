// How one side of a box becomes weights, in float64. This follows rules.py operation by operation, and is
// compiled without fused multiply-adds, so that a sample or an edge falls on the same side as on the CPU.

constexpr double MAX_COORD = 1e150;

__device__ inline double clip(double value, double low, double high) { return min(max(value, low), high); }

struct Side {
    double start, length, width;  // of the box, and the width of one bin
    int size, bins, rule;
    int64 ratio;
    bool single, exact;
    // With check_values off, bad rows get this far. They read nothing.
    bool valid;

    __device__ Side(
        const Regions& regions, const double* boxes, const int64* images, const int64* levels, int64 box,
        int axis
    )
        : bins(regions.bins[axis]),
          rule(regions.rule),
          ratio(regions.ratio[axis]),
          single(regions.single),
          exact(regions.exact) {
        const double* corners = boxes + box * 2 * AXES;
        valid = images[box] >= 0 && levels[box] >= 0;
        for (int i = 0; i < 2 * AXES; ++i) valid &= bool(isfinite(corners[i]));
        int level = valid ? levels[box] : 0;
        size = regions.size[level][axis];
        double scale = regions.scale[level];
        auto on_map = [&](double corner) {
            return clip(corner, -MAX_COORD / scale, MAX_COORD / scale) * scale;
        };
        start = on_map(corners[axis]);
        double end = on_map(corners[AXES + axis]);

        if (rule == SAMPLING) {
            start -= 0.5 * regions.aligned;
            length = end - 0.5 * regions.aligned - start;
            length = regions.aligned ? length : max(length, 1.0);
        } else if (rule == INTEGRATION) {
            length = end - start;
        } else {
            start = round(to_single(start));
            length = to_single(max(round(to_single(end)) - start + regions.inclusive, 1.0));
        }
        width = to_single(length / bins);
    }

    __device__ double to_single(double value) const {
        return single ? float(clip(value, -1e38, 1e38)) : value;
    }
    __device__ double samples() const { return ratio ? double(ratio) : max(ceil(width), 0.0); }

    // Calls visit(cell, fraction) for each valid sample of a bin, or under ROUNDING for each of its cells.
    template <class Visit>
    __device__ void for_candidates(int bin, Visit visit) const {
        if (!valid) return;
        if (rule == ROUNDING) {
            Span cells = whole_cells(bin);
            for (int cell = cells.first; cell < cells.end; ++cell) visit(cell, 0.0);
            return;
        }
        // `edge` is times the number of bins. One division at the end keeps a sample on a cell exactly there.
        double edge = start * bins + bin * length, count = samples(), skipped = 0, tries = count;
        if (!ratio) {
            // A huge box has any number of samples, but they are over half a cell apart.
            if (count > 2) skipped = max(floor((-bins - edge) * count / max(length, 1.0)) - 1, 0.0);
            tries = min(count, 2.0 * size + 6);
        }
        for (double i = 0; i < tries && skipped + i < count; ++i) {
            double place = (edge * count + (skipped + i + 0.5) * length) / (bins * count);
            if (place < -1 || place > size) continue;
            place = clip(place, 0, size - 1);
            visit(int(place), place - int(place));
        }
    }

    // Calls visit(cell, weight) for the terms of a bin's mean. A cell may come more than once.
    template <class Visit>
    __device__ void for_weights(int bin, Visit visit) const {
        if (rule == INTEGRATION) {
            if (!valid || width <= 0) return;
            double low = start + bin * length / bins, high = start + (bin + 1) * length / bins;
            int end = clip(floor(high) + 2, 0, size);
            for (int cell = clip(floor(low), 0, size); cell < end; ++cell) {
                double from = low - cell, to = high - cell;
                visit(cell, half_tent(from, to, -1, 1) + half_tent(from, to, 0, -1));
            }
            return;
        }
        double count = rule == ROUNDING ? whole_cells(bin).end - whole_cells(bin).first : samples();
        for_candidates(bin, [&](int cell, double fraction) {
            visit(cell, (1 - fraction) / count);
            if (fraction > 0) visit(cell + 1, fraction / count);
        });
    }

    __device__ Span whole_cells(int bin) const {
        auto edge = [&](int i) { return exact ? i * length / bins : to_single(i * width); };
        double first = start + floor(edge(bin)), end = start + ceil(edge(bin + 1));
        return {int(clip(first, 0, size)), int(clip(end, 0, size)), 0, 0};
    }

    // The part of a bin under one half of a cell's tent function, times the height at the middle of that
    // part.
    __device__ double half_tent(double low, double high, double foot, double slope) const {
        double a = clip(low, foot, foot + 1), b = clip(high, foot, foot + 1);
        double share = low >= foot && high < foot + 1 ? 1 : high > low ? (b - a) / (high - low) : 0;
        return share * (1 + (a + b) * (slope / 2));
    }
};
