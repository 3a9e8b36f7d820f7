// A rotated box, and its overlap with another by the method of geometry.py.

// A segment's ends, clamped to [-half, half], and the fractions of it that are cut off at each.
struct Clamped {
    double first, last, before = 0, after = 0;

    __device__ Clamped(double start, double end, double half)
        : first(min(max(start, -half), half)), last(min(max(end, -half), half)) {
        if (first == last) return;
        before = (first - start) / (end - start);
        after = (end - last) / (end - start);
    }
};

struct Box {
    double y, x, h, w, angle;

    __device__ Box(const double* rows, int64, int64 i)
        : y(rows[5 * i]),
          x(rows[5 * i + 1]),
          h(rows[5 * i + 2]),
          w(rows[5 * i + 3]),
          angle(rows[5 * i + 4]) {}

    __device__ double shared(const Box& b) const {
        double dy = y - b.y, dx = x - b.x, reach = (h + w + (b.h + b.w)) / 2;
        if (!(fabs(dy) < reach && fabs(dx) < reach && min(min(h, w), min(b.h, b.w)) > 0)) return 0;
        double cy = dy * cos(b.angle) - dx * sin(b.angle), cx = dy * sin(b.angle) + dx * cos(b.angle);
        double c = cos(angle - b.angle), s = sin(angle - b.angle);
        // Boxes that an axis of either one separates get exactly 0, and not a sum of rounding errors.
        if (2 * fabs(cy) >= b.h + h * fabs(c) + w * fabs(s)) return 0;
        if (2 * fabs(cx) >= b.w + h * fabs(s) + w * fabs(c)) return 0;
        if (2 * fabs(cy * c - cx * s) >= h + b.h * fabs(c) + b.w * fabs(s)) return 0;
        if (2 * fabs(cy * s + cx * c) >= w + b.h * fabs(s) + b.w * fabs(c)) return 0;

        double total = 0, v = -h / 2, u = -w / 2;
        double from_y = cy + (v * c + u * s), from_x = cx + (u * c - v * s);
        for (int edge = 0; edge < 4; ++edge) {
            if (edge % 2) v = -v;
            if (edge % 2 == 0) u = -u;
            double to_y = cy + (v * c + u * s), to_x = cx + (u * c - v * s), run = to_x - from_x;
            Clamped down(from_y, to_y, b.h / 2);
            Clamped across(from_x + down.before * run, to_x - down.after * run, b.w / 2);
            double tilt = (across.first - across.last) * (across.before - across.after);
            total += (down.last - down.first) * (across.first + across.last + tilt);
            from_y = to_y;
            from_x = to_x;
        }
        return min(max(total / 2, 0.0), min(h * w, b.h * b.w));
    }

    __device__ double iou(const Box& other) const {
        double both = shared(other);
        return both > 0 ? both / (h * w + other.h * other.w - both) : 0;
    }
};

// `out` is (rows, columns), with one column if the boxes are paired.
extern "C" __global__ void shared_areas(
    const double* a, const double* b, int64 paired, int64 rows, int64 columns, double* out
) {
    Index row = thread_index(), column = peel(row, columns);
    if (row < rows) out[thread_index()] = Box(a, 0, row).shared(Box(b, 0, paired ? row : column));
}
