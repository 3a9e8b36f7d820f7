// Non-maximum suppression of `count` boxes that are in order, of the kind that a header defines as Box.
// A word has a bit for each of 64 boxes.
// Both kernels take the `rows` boxes from `first_row` on, which is a multiple of 64, and `overlaps` is
// (rows, words). It is compiled without fused multiply-adds, so that an IoU rounds as on the CPU.

using Word = unsigned long long;
constexpr int BITS = 64;

// Which later boxes of its own group each box would suppress. A warp's lanes take neighbouring rows, so
// they all read the same other box at once.
extern "C" __global__ void find_overlaps(
    const double* boxes, const int64* run_ends, double threshold, int64 count, int64 first_row, int64 rows,
    int64 words, Word* overlaps
) {
    Index word = thread_index(), row = peel(word, rows);
    if (word >= words) return;
    int64 i = first_row + row, first = int64(word) * BITS;
    Box box(boxes, count, i);
    Word bits = 0;
    for (int64 j = max(first, i + 1); j < min(first + BITS, run_ends[i]); ++j) {
        if (box.iou(Box(boxes, count, j)) > threshold) bits |= Word(1) << (j - first);
    }
    overlaps[row * words + word] = bits;
}

// One block walks the rows in order, a word of them at a time. `removed` carries over between chunks.
extern "C" __global__ void keep_in_order(
    const Word* overlaps, int64 first_row, int64 rows, int64 words, Word* removed, bool* kept
) {
    __shared__ Word within_word[BITS];
    for (int64 row = 0; row < rows; row += BITS) {
        int64 word = (first_row + row) / BITS;
        int count = min(rows - row, int64(BITS)), thread = threadIdx.x;
        if (thread < count) within_word[thread] = overlaps[(row + thread) * words + word];
        __syncthreads();

        Word suppressed = removed[word];
        for (int i = 0; i < count; ++i) {
            if (!(suppressed >> i & 1)) suppressed |= within_word[i];
        }
        if (thread < count) kept[first_row + row + thread] = !(suppressed >> thread & 1);
        for (int64 later = word + 1 + thread; later < words; later += BLOCK) {
            Word bits = removed[later];
            for (int i = 0; i < count; ++i) {
                if (!(suppressed >> i & 1)) bits |= overlaps[(row + i) * words + later];
            }
            removed[later] = bits;
        }
        __syncthreads();
    }
}
