// (batch, rows, columns) to (batch, columns, rows). A block takes a square tile through shared memory, so
// that both its reads and its writes are coalesced.
extern "C" __global__ void swap_last_axes(const T* a, T* out, int64 rows, int64 columns) {
    // The spare column puts the elements of a column in different banks.
    __shared__ T tile[WARP][WARP + 1];
    Index matrix = blockIdx.x;
    int64 left = peel(matrix, (columns + WARP - 1) / WARP) * WARP;
    int64 top = peel(matrix, (rows + WARP - 1) / WARP) * WARP;
    int64 start = matrix * rows * columns;
    int lane = lane_index();

    for (int i = threadIdx.x / WARP; i < WARP; i += WARPS) {
        if (top + i < rows && left + lane < columns)
            tile[i][lane] = a[start + (top + i) * columns + left + lane];
    }
    __syncthreads();
    for (int i = threadIdx.x / WARP; i < WARP; i += WARPS) {
        if (left + i < columns && top + lane < rows)
            out[start + (left + i) * rows + top + lane] = tile[lane][i];
    }
}
