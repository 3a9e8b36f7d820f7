// An upright box, for suppression.cu.
struct Box {
    double top, left, bottom, right;

    __device__ Box(const double* columns, int64 count, int64 i)
        : top(columns[i]),
          left(columns[count + i]),
          bottom(columns[2 * count + i]),
          right(columns[3 * count + i]) {}

    __device__ double area() const { return max(bottom - top, 0.0) * max(right - left, 0.0); }

    __device__ double iou(const Box& other) const {
        double height = max(min(bottom, other.bottom) - max(top, other.top), 0.0);
        double shared = height * max(min(right, other.right) - max(left, other.left), 0.0);
        return shared > 0 ? shared / (area() + other.area() - shared) : 0;
    }
};
