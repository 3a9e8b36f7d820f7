// Normalize of nodes.py and its first backward, each as a pass of sums, a small kernel that turns them
// into the tables of `combine`, and that pass. `statistics` is (2, rows): offset and variance.

// What the sums are measured from: the centre of an earlier round, or else any one of the values.
__device__ double pivot(const Problem& p, const Sum* x, const Sum* centre, int64 first_row) {
    return centre ? centre[first_row] : x[p.row_start(first_row)];
}

extern "C" __global__ void pivoted_moments(const Problem p, const Sum* x, const Sum* centre, double* parts) {
    ThreadRange range(p);
    double from = pivot(p, x, centre, p.first_row(range.row)), total = 0, squares = 0;
#pragma unroll 4
    for (int64 i = range.start; i < range.stop; i += range.step) {
        double u = x[i] - from;
        total += u;
        squares += u * u;
    }
    store_sums(p, range, total, squares, parts);
}

// The lanes of a warp divide some rows among them: `width` in a run from `first`, in each of `samples`
// samples. Calls visit(row, part) for each of their `chunks` parts.
template <class Visit>
__device__ void for_parts(
    const Problem& p, int64 first, int64 samples, int64 width, int64 chunks, Visit visit
) {
    for (Index i = lane_index(); i < samples * width * chunks; i += WARP) {
        Index sample = i, chunk = peel(sample, chunks), channel = peel(sample, width);
        int64 row = first + sample * p.channels + channel;
        visit(row, row * chunks + chunk);
    }
}

__device__ void store_tables(
    const Problem& p, Sum* tables, int64 row, Sum centre, double alpha, double shift, double beta
) {
    tables[row] = centre;
    tables[p.rows() + row] = Sum(alpha);
    tables[2 * p.rows() + row] = Sum(shift);
    tables[3 * p.rows() + row] = Sum(beta);
}

// A warp for each set of rows that share statistics.
extern "C" __global__ void forward_tables(
    const Problem p, const Sum* x, const Sum* old_centre, const double* parts, const Sum* gamma,
    const Sum* beta, double eps, Sum* tables, double* statistics
) {
    int64 first_row = warp_index() * p.width;
    if (first_row >= p.rows() / p.samples) return;
    double total = 0, squares = 0;
    for_parts(p, first_row, p.samples, p.width, p.chunks, [&](int64, int64 part) {
        total += parts[part];
        squares += parts[p.rows() * p.chunks + part];
    });
    double from = pivot(p, x, old_centre, first_row), distance = warp_sum(total) / p.count();
    double variance = warp_sum(squares) / p.count() - distance * distance;
    if (variance < 0) variance = 0;
    Sum centre = Sum(from + distance);
    double offset = (from - centre) + distance, inverse = 1 / sqrt(variance + eps);

    for_parts(p, first_row, p.samples, p.width, 1, [&](int64 row, int64) {
        double scale = gamma[row % p.channels] * inverse;
        store_tables(p, tables, row, centre, scale, beta[row % p.channels] - offset * scale, 0);
        statistics[row] = offset;
        statistics[p.rows() + row] = variance;
    });
}

// One part's terms of the gradients of beta and gamma, from the moments of gy and x.
struct Terms {
    double beta, gamma;

    __device__ Terms(
        const Problem& p, const double* parts, const double* offset, const double* variance, double eps,
        int64 row, int64 part
    ) {
        beta = parts[part];
        gamma = (parts[p.rows() * p.chunks + part] - beta * offset[row]) / sqrt(variance[row] + eps);
    }
};

// A warp for each set of rows that share statistics.
extern "C" __global__ void backward_tables(
    const Problem p, const double* parts, const double* offset, const double* variance, double eps,
    const Sum* centre, const Sum* gamma, Sum* tables
) {
    int64 first_row = warp_index() * p.width;
    if (first_row >= p.rows() / p.samples) return;
    double of_beta = 0, of_gamma = 0;
    for_parts(p, first_row, p.samples, p.width, p.chunks, [&](int64 row, int64 part) {
        Terms terms(p, parts, offset, variance, eps, row, part);
        of_beta += gamma[row % p.channels] * terms.beta;
        of_gamma += gamma[row % p.channels] * terms.gamma;
    });
    double inverse = 1 / sqrt(variance[first_row] + eps);
    double slope = -warp_sum(of_gamma) / p.count() * inverse * inverse;
    double shift = -(warp_sum(of_beta) / p.count() * inverse + slope * offset[first_row]);
    for_parts(p, first_row, p.samples, p.width, 1, [&](int64 row, int64) {
        store_tables(p, tables, row, centre[row], slope, shift, gamma[row % p.channels] * inverse);
    });
}

// A warp for each channel.
extern "C" __global__ void parameter_gradients(
    const Problem p, const double* parts, const double* offset, const double* variance, double eps,
    Sum* g_gamma, Sum* g_beta
) {
    int64 channel = warp_index();
    if (channel >= p.channels) return;
    double of_beta = 0, of_gamma = 0;
    for_parts(p, channel, p.batch, 1, p.chunks, [&](int64 row, int64 part) {
        Terms terms(p, parts, offset, variance, eps, row, part);
        of_beta += terms.beta;
        of_gamma += terms.gamma;
    });
    of_gamma = warp_sum(of_gamma);
    of_beta = warp_sum(of_beta);
    if (lane_index() == 0) {
        g_gamma[channel] = Sum(of_gamma);
        g_beta[channel] = Sum(of_beta);
    }
}
