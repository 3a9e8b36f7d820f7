// Sums in float64 over the middle axis of (outer, length, inner), which is cut into `chunks`. The result is
// (outer, chunks, inner). Of `x` and `wide_x` one is null, and so is one of `out` and `wide_out`.
//
// A *team* of `depth` by `lanes` threads adds up one chunk of `lanes` neighbouring columns. Both are powers
// of two, and a block holds whole teams.
extern "C" __global__ void sum_middle_axis(
    const T* x, const double* wide_x, T* out, double* wide_out, int64 outer, int64 length, int64 inner,
    int64 chunks, int64 depth, int64 lanes
) {
    __shared__ double sums[BLOCK];
    Index slab = thread_index(), column = peel(slab, lanes), member = peel(slab, depth);
    column += peel(slab, (inner + lanes - 1) / lanes) * Index(lanes);
    Index chunk = peel(slab, chunks);
    bool live = slab < outer && column < inner;

    double sum = 0;
    if (live) {
        int64 each = (Index(length) + Index(chunks) - 1) / Index(chunks),
              start = slab * length * inner + column;
        int64 first = start + (chunk * each + member) * inner, step = depth * inner;
        int64 end = start + min((chunk + 1) * each, length) * inner;
        if (x) {
#pragma unroll 4
            for (int64 i = first; i < end; i += step) sum += double(x[i]);
        } else {
#pragma unroll 4
            for (int64 i = first; i < end; i += step) sum += wide_x[i];
        }
    }
    for (int half = depth / 2; half > 0; half /= 2) {
        if (member >= half && member < 2 * half) sums[threadIdx.x] = sum;
        __syncthreads();
        if (member < half) sum += sums[threadIdx.x + half * lanes];
    }
    if (live && member == 0) {
        int64 place = (slab * chunks + chunk) * inner + column;
        if (out) {
            out[place] = T(sum);
        } else {
            wide_out[place] = sum;
        }
    }
}
