// WIDTH neighbouring values, which one instruction loads or stores. Indices count Packs.
struct alignas(sizeof(T) * WIDTH) Pack {
    T values[WIDTH];

    __device__ static Pack at(const T* array, int64 i) { return reinterpret_cast<const Pack*>(array)[i]; }
    __device__ void store(T* array, int64 i) const { reinterpret_cast<Pack*>(array)[i] = *this; }

    __device__ static Pack zeros() {
        Pack pack;
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) pack.values[k] = T(0.0f);
        return pack;
    }
};

struct PackSum {
    Sum values[WIDTH] = {};

    template <class Term>
    __device__ void add(const Term& term) {
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) values[k] += Sum(term.values[k]);
    }

    __device__ void add(const Pack& a, const Pack& b) {
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) values[k] += Sum(a.values[k]) * Sum(b.values[k]);
    }

    __device__ void store(T* array, int64 i) const {
        Pack pack;
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) pack.values[k] = T(values[k]);
        pack.store(array, i);
    }
};
