// The maps of patterns.py, with a thread for each value on the small side. Arrays are channels-last.

struct Picks {
    const int64* images;
    const int* cells;
    const Sum* fractions;  // or null
    int64 count, per_row, channels, map_cells, width;

    // Calls visit(corner, place, weight) for each place in the map that has a share in value i.
    template <class Visit>
    __device__ void for_shares(Index i, Visit visit) const {
        if (cells[i] < 0) return;
        int64 place = (images[i / Index(per_row)] * map_cells + cells[i]) * channels + i % Index(channels);
        Sum fy = fractions ? fractions[i] : 0, fx = fractions ? fractions[count + i] : 0;
#pragma unroll
        for (int corner = 0; corner < 4; ++corner) {
            Sum weight = (corner / 2 ? fy : 1 - fy) * (corner % 2 ? fx : 1 - fx);
            if (weight != 0) visit(corner, place + (corner / 2 * width + corner % 2) * channels, weight);
        }
    }
};

extern "C" __global__ void gather_picks(const Picks picks, const T* x, T* y) {
    Index i = thread_index();
    if (i >= picks.count) return;
    Sum total = 0;
    picks.for_shares(i, [&](int, int64 place, Sum weight) { total += weight * Sum(x[place]); });
    y[i] = T(total);
}

// `x` starts as zeros.
extern "C" __global__ void scatter_picks(const Picks picks, const T* y, Sum* x) {
    Index i = thread_index();
    if (i >= picks.count) return;
    picks.for_shares(i, [&](int, int64 place, Sum weight) { atomicAdd(x + place, weight * Sum(y[i])); });
}

// What `scatter_picks` would add for one corner, and where, to be added in a fixed order. -1 is nowhere.
extern "C" __global__ void list_picks(
    const Picks picks, const T* y, int64 wanted, int64* places, Sum* terms
) {
    Index i = thread_index();
    if (i >= picks.count) return;
    places[i] = -1;
    terms[i] = 0;
    picks.for_shares(i, [&](int corner, int64 place, Sum weight) {
        if (corner != wanted) return;
        places[i] = place;
        terms[i] = weight * Sum(y[i]);
    });
}

// `out` starts as zeros.
extern "C" __global__ void sum_members(
    const T* x, const int64* starts, const int64* sources, int64 runs, int64 channels, const int64* targets,
    const double* weights, T* out
) {
    Index run = thread_index(), c = peel(run, channels);
    if (run >= runs) return;
    Sum total = 0;
    for (int64 i = starts[run]; i < starts[run + 1]; ++i)
        total += Sum(weights[i]) * Sum(x[sources[i] * channels + c]);
    out[targets[starts[run]] * channels + c] = T(total);
}

extern "C" __global__ void best_members(
    const T* x, const int64* starts, const int64* sources, int64 runs, int64 channels, int* winners
) {
    Index run = thread_index(), c = peel(run, channels);
    if (run >= runs) return;
    Sum best = 0;
    int winner = -1;
    for (int64 i = starts[run]; i < starts[run + 1]; ++i) {
        Sum value = Sum(x[sources[i] * channels + c]);
        if (winner < 0 || beats(value, best)) {
            best = value;
            winner = sources[i];
        }
    }
    winners[thread_index()] = winner;
}
