// The weights of every box, which one kernel builds and those of all the derivatives read.
// See geometry.py. There are LEVELS channels-last maps of AXES spatial axes.
struct Regions {
    int64 boxes, batch, channels, aligned;
    int64 most_bins, slots;  // the lengths of a box's spans and weights on one axis
    int64 bins[AXES], ratio[AXES];  // a ratio of 0 is automatic
    int64 size[LEVELS][AXES];
    double scale[LEVELS];
};

// The cells from `first` to `end` on one axis. A bin's weight for cell k is in slot `k + shift`.
struct alignas(16) Span {
    int first, end, shift, unused;

    __device__ bool holds(int cell) const { return cell >= first && cell < end; }
};

// One box's share of `spans`, (boxes, AXES, most_bins + 1, 4), and `weights`, (boxes, AXES, slots). The
// last span of an axis is the box's footprint, which holds all its bins.
template <class Int, class Real>
struct Tables {
    Int* spans;
    Real* weights;
    int64 most_bins, slots;

    __device__ Tables(const Regions& regions, Int* all_spans, Real* all_weights, int64 box)
        : spans(all_spans + box * AXES * (regions.most_bins + 1) * 4),
          weights(all_weights + box * AXES * regions.slots),
          most_bins(regions.most_bins),
          slots(regions.slots) {}

    __device__ Int* place(int axis, int64 bin) const { return spans + (axis * (most_bins + 1) + bin) * 4; }
    __device__ Span span(int axis, int64 bin) const { return *reinterpret_cast<const Span*>(place(axis, bin)); }
    __device__ Span footprint(int axis) const { return span(axis, most_bins); }
    __device__ Real& weight(int axis, const Span& span, int cell) const {
        return weights[axis * slots + cell + span.shift];
    }
};
