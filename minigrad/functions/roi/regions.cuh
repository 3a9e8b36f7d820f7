// What the RoI kernels share. There are LEVELS channels-last maps of AXES spatial axes.

enum { SAMPLING, INTEGRATION, ROUNDING };

// Regions of geometry.py, and its rule.
struct Regions {
    int64 boxes, batch, channels;
    int64 max_bins, slots;  // the lengths of a box's spans and weights on one axis
    int64 rule, aligned, inclusive, single, exact;
    int64 ratio[AXES], bins[AXES];  // a ratio of 0 is automatic
    int64 size[LEVELS][AXES];
    double scale[LEVELS];
};

// Entries of rules.py for each axis, as (boxes, bins, length). The lengths are 0 if none are given.
struct Given {
    const int64* cells[AXES];
    const double* weights[AXES];
    int64 length[AXES];

    // Calls visit(cell, weight) for those of one bin of one box.
    template <class Visit>
    __device__ void for_entries(int axis, int64 row, Visit visit) const {
        for (int64 i = row * length[axis]; i < (row + 1) * length[axis]; ++i) {
            if (cells[axis][i] >= 0 && weights[axis][i] != 0) visit(int(cells[axis][i]), weights[axis][i]);
        }
    }
};

template <class Value>
struct Maps {
    Value* data[LEVELS];

    // Uses selects, since an index that varies would have the compiler copy the array to local memory.
    __device__ Value* of(int level) const {
        Value* found = data[0];
#pragma unroll
        for (int i = 1; i < LEVELS; ++i) found = level == i ? data[i] : found;
        return found;
    }
};

// A lane's WIDTH channels, which are WARP apart, so that reads are coalesced. A warp has one *chunk*.
struct Channels {
    int64 first, count;

    // Takes the chunk's number off the warp's index.
    __device__ Channels(Index& work, int64 channels) : count(channels) {
        first = peel(work, (channels + WARP * WIDTH - 1) / (WARP * WIDTH)) * WARP * WIDTH + lane_index();
    }

    // The k-th of them, or past the end the last one. Loads that no branch guards are all in flight at once.
    __device__ int64 clamped(int k) const { return min(first + k * WARP, count - 1); }

    // Calls visit(channel, k) for the k-th of them.
    template <class Visit>
    __device__ void each(Visit visit) const {
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) {
            if (first + k * WARP < count) visit(first + k * WARP, k);
        }
    }
};

// The cells from `first` to `end` on one axis. A bin's weight for cell k is in slot `k + shift`.
struct alignas(16) Span {
    int first, end, shift, unused;

    __device__ bool holds(int cell) const { return cell >= first && cell < end; }
};

// The weights, which one kernel builds and those of all the derivatives read.
// This is one box's share of `spans`, (boxes, AXES, max_bins + 1, 4), and `weights`, (boxes, AXES, slots).
// The last span of an axis is the box's footprint, which holds all its bins.
template <class Int, class Real>
struct Tables {
    Int* spans;
    Real* weights;
    int64 max_bins, slots;

    __device__ Tables(const Regions& regions, Int* all_spans, Real* all_weights, int64 box)
        : spans(all_spans + box * AXES * (regions.max_bins + 1) * 4),
          weights(all_weights + box * AXES * regions.slots),
          max_bins(regions.max_bins),
          slots(regions.slots) {}

    __device__ Int* place(int axis, int64 bin) const { return spans + (axis * (max_bins + 1) + bin) * 4; }
    __device__ Span span(int axis, int64 bin) const {
        return *reinterpret_cast<const Span*>(place(axis, bin));
    }
    __device__ Span footprint(int axis) const { return span(axis, max_bins); }
    __device__ Real& weight(int axis, const Span& span, int cell) const {
        return weights[axis * slots + cell + span.shift];
    }
};
