// Normalization of a (batch, channels, length) array. float16 has been widened to Sum before it gets here.
//
// A *row* is one sample's one channel, and a *table* has a number for each row. Rows are cut into chunks.
// A pass leaves two float64 sums for each chunk in `parts`, (2, rows, chunks), and a later kernel adds
// those up in a fixed order, so there are no atomics.
struct Problem {
    int64 batch, channels, length, chunks;
    int64 nhwc;  // channels are innermost in memory
    // Statistics are shared by runs of `width` channels, and by `samples` samples: one, or the whole batch.
    int64 width, samples;

    __device__ int64 rows() const { return batch * channels; }
    __device__ int64 count() const { return samples * width * length; }
    __device__ int64 row_start(int64 row) const {
        return nhwc ? row / channels * length * channels + row % channels : row * length;
    }
    // The first of the rows that share their statistics with this one.
    __device__ int64 first_row(int64 row) const {
        return (samples > 1 ? row % channels : row) / width * width;
    }
};

// This thread's values: those from `start` to `stop` by `step`, all in one chunk of one row. Neighbouring
// lanes get neighbouring addresses. So a warp takes an NCHW chunk, and a block takes the NHWC
// chunks of WARP channels.
struct ThreadRange {
    Index row, chunk;
    int64 start, stop, step;
    bool valid;

    __device__ ThreadRange(const Problem& p) {
        int64 spacing = p.nhwc ? p.channels : 1, first;
        if (p.nhwc) {
            Index sample = blockIdx.x;
            Index channel = peel(sample, (p.channels + WARP - 1) / WARP) * WARP + lane_index();
            chunk = peel(sample, p.chunks);
            valid = channel < p.channels;
            row = valid ? sample * Index(p.channels) + channel : 0;
            start = sample * p.length * p.channels + channel;
            first = threadIdx.x / WARP;
            step = WARPS * spacing;
        } else {
            row = warp_index();
            chunk = peel(row, p.chunks);
            valid = row < p.rows();
            row = valid ? row : 0;
            start = row * p.length;
            first = lane_index();
            step = WARP;
        }
        int64 each = (Index(p.length) + Index(p.chunks) - 1) / Index(p.chunks);
        stop = valid ? start + min((chunk + 1) * each, p.length) * spacing : 0;
        start += (chunk * each + first) * spacing;
    }
};

// Adds up the sums of the threads that share a chunk. Every thread of the block must call it.
__device__ void store_sums(
    const Problem& p, const ThreadRange& range, double total, double products, double* parts
) {
    __shared__ double shared[2][WARPS][WARP];
    int lane = lane_index(), warp = threadIdx.x / WARP;
    if (p.nhwc) {
        shared[0][warp][lane] = total;
        shared[1][warp][lane] = products;
        __syncthreads();
        for (int other = 1; other < WARPS && warp == 0; ++other) {
            total += shared[0][other][lane];
            products += shared[1][other][lane];
        }
    } else {
        total = warp_sum(total);
        products = warp_sum(products);
    }
    if (range.valid && (p.nhwc ? warp : lane) == 0) {
        parts[range.row * p.chunks + range.chunk] = total;
        parts[(p.rows() + range.row) * p.chunks + range.chunk] = products;
    }
}

// The sums of u and u * v, where u = a - centre_a and v = b - centre_b. A null centre is 0.
extern "C" __global__ void moments(
    const Problem p, const Sum* a, const Sum* centre_a, const Sum* b, const Sum* centre_b, double* parts
) {
    ThreadRange range(p);
    double from_a = centre_a ? centre_a[range.row] : 0, from_b = centre_b ? centre_b[range.row] : 0;
    double total = 0, products = 0;
#pragma unroll 4
    for (int64 i = range.start; i < range.stop; i += range.step) {
        double u = a[i] - from_a;
        total += u;
        products += u * (b[i] - from_b);
    }
    store_sums(p, range, total, products, parts);
}

// `tables` is (4, rows): centre, alpha, shift and beta of alpha * (a - centre) + shift + beta * b.
// b may be null.
extern "C" __global__ void combine(
    const Problem p, const Sum* tables, const Sum* __restrict__ a, const Sum* __restrict__ b,
    Sum* __restrict__ out
) {
    ThreadRange range(p);
    const Sum* own = tables + range.row;
    Sum centre = own[0], alpha = own[p.rows()], shift = own[2 * p.rows()], beta = own[3 * p.rows()];
#pragma unroll 4
    for (int64 i = range.start; i < range.stop; i += range.step) {
        Sum value = (a[i] - centre) * alpha + shift;
        out[i] = b ? value + b[i] * beta : value;
    }
}
