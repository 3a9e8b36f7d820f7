// The largest cell or sample of each bin. It is compiled without fused multiply-adds, so that the same
// sample wins as on the CPU.

// Linear interpolation. Equal ends give exactly their value, so that rounding breaks no ties.
__device__ Sum lerp(Sum a, Sum b, Sum fraction) { return a == b ? a : a * (1 - fraction) + b * fraction; }

// A warp for each chunk of each bin of each box. `fractions` is (2, as many as y), or null for whole cells.
extern "C" __global__ void bin_maxima(
    const __grid_constant__ Regions regions, const double* boxes, const int64* images, const int64* levels,
    const T* x, double empty, T* y, int* cells, Sum* fractions
) {
    Index box = warp_index();
    Channels channels(box, regions.channels);
    int64 row = box;
    int j = peel(box, regions.bins[1]), i = peel(box, regions.bins[0]);
    if (box >= regions.boxes) return;
    Side down(regions, boxes, images, levels, box, 0), across(regions, boxes, images, levels, box, 1);

    Sum best[WIDTH], best_fy[WIDTH] = {}, best_fx[WIDTH] = {};
    int winner[WIDTH];
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) {
        best[k] = Sum(empty);
        winner[k] = -1;
    }
    int64 image = images[box];
    down.for_candidates(i, [&](int top, Sum fy) {
        across.for_candidates(j, [&](int left, Sum fx) {
            const T* near = x + ((image * down.size + top) * across.size + left) * regions.channels;
            int64 right = fx > 0 ? regions.channels : 0, below = fy > 0 ? across.size * regions.channels : 0;
            Sum values[WIDTH];
#pragma unroll
            for (int k = 0; k < WIDTH; ++k) values[k] = Sum(near[channels.clamped(k)]);
            if (fractions) {
#pragma unroll
                for (int k = 0; k < WIDTH; ++k) {
                    const T* cell = near + channels.clamped(k);
                    Sum lower = lerp(Sum(cell[below]), Sum(cell[below + right]), fx);
                    values[k] = lerp(lerp(values[k], Sum(cell[right]), fx), lower, fy);
                }
            }
#pragma unroll
            for (int k = 0; k < WIDTH; ++k) {
                bool wins = (winner[k] < 0) | beats(values[k], best[k]);
                best[k] = wins ? values[k] : best[k];
                winner[k] = wins ? top * across.size + left : winner[k];
                best_fy[k] = wins ? fy : best_fy[k];
                best_fx[k] = wins ? fx : best_fx[k];
            }
        });
    });
    int64 count = regions.boxes * regions.bins[0] * regions.bins[1] * regions.channels;
    channels.each([&](int64 c, int k) {
        int64 at = row * regions.channels + c;
        y[at] = T(best[k]);
        cells[at] = winner[k];
        if (fractions) {
            fractions[at] = best_fy[k];
            fractions[count + at] = best_fx[k];
        }
    });
}
