// Which points are in which voxel. It is compiled without fused multiply-adds, so that a point on a voxel's
// boundary falls on the same side as on the CPU.

struct Cloud {
    const double* frames;   // (boxes, 8)
    const int64* ranges;    // (2, boxes)
    const double* columns;  // (3, points)
    int64 boxes, points, grid[3];
    int64 chunks, chunk_size;

    // The flat voxel of a box that a point is in, or -1.
    __device__ int64 voxel(int64 box, int64 point) const {
        const double* frame = frames + box * 8;
        double dx = columns[point] - frame[0], dy = columns[points + point] - frame[1],
               z = columns[2 * points + point];
        double bottom = frame[2], sx = frame[3], sy = frame[4], sz = frame[5];
        double u = dx * frame[6] + dy * frame[7], v = dy * frame[6] - dx * frame[7];
        if (!(fabs(u) < sx / 2 && fabs(v) < sy / 2 && z >= bottom && z <= bottom + sz)) return -1;
        auto voxel_index = [](double offset, double side, int64 count) {
            double place = floor(offset / side * count);
            place += (place + 1) * side - offset * count <= 0;  // As in cpu.py.
            return int64(min(max(place, 0.0), count - 1.0));
        };
        int64 flat = box * grid[0] + voxel_index(u + sx / 2, sx, grid[0]);
        flat = flat * grid[1] + voxel_index(v + sy / 2, sy, grid[1]);
        return flat * grid[2] + voxel_index(z - bottom, sz, grid[2]);
    }
};

// A warp for each chunk of each box's points. With `members` null it counts them. It then runs again with
// the running totals in `counts`, and lists them in order: `members` is (2, total), voxels and then points.
extern "C" __global__ void find_members(const Cloud cloud, int64* counts, int64 total, int64* members) {
    Index box = warp_index(), chunk = peel(box, cloud.chunks);
    if (box >= cloud.boxes) return;
    int64 first = cloud.ranges[box] + chunk * cloud.chunk_size;
    int64 end = min(first + cloud.chunk_size, cloud.ranges[cloud.boxes + box]);
    int64 next = members && warp_index() ? counts[warp_index() - 1] : 0;
    for (; first < end; first += WARP) {
        int64 point = first + lane_index(), voxel = point < end ? cloud.voxel(box, point) : -1;
        unsigned hits = __ballot_sync(ALL_LANES, voxel >= 0);
        if (members && voxel >= 0) {
            int64 at = next + __popc(hits & ((1u << lane_index()) - 1));
            members[at] = voxel;
            members[total + at] = point;
        }
        next += __popc(hits);
    }
    if (!members && lane_index() == 0) counts[warp_index()] = next;
}

// For each run of members and each channel, the point with the largest value.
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
