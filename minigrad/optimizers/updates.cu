// One formula on many parameters. Each parameter has a range of thread blocks.
constexpr int VALUES_PER_THREAD = 4;

struct Entry {
    int64 first_block, size;
    T* w;
    const T* g;
    T* state[3];
    double scalars[7];
};

// One value of each state array.
struct State {
    const Entry& entry;
    int64 i;

    __device__ T& operator()(int k) const { return entry.state[k][i]; }
};

// Calls formula(w, g, state, scalars) on this thread's values.
// With no table, `only` is the one entry.
template <class Formula>
__device__ void update(const Entry& only, const Entry* table, int64 count, Formula formula) {
    int64 low = 0, high = count;
    while (high - low > 1) {
        int64 middle = (low + high) / 2;
        (table[middle].first_block <= blockIdx.x ? low : high) = middle;
    }
    const Entry entry = table ? table[low] : only;
    Sum scalars[7];
#pragma unroll
    for (int k = 0; k < 7; ++k) scalars[k] = Sum(entry.scalars[k]);
    int64 start = (blockIdx.x - entry.first_block) * BLOCK * VALUES_PER_THREAD;
    for (int64 i = start + threadIdx.x; i < min(start + BLOCK * VALUES_PER_THREAD, entry.size); i += BLOCK) {
        Sum w = entry.w[i];
        formula(w, Sum(entry.g[i]), State{entry, i}, scalars);
        entry.w[i] = T(w);
    }
}

__device__ inline Sum store(T& place, Sum value) {
    place = T(value);
    return value;
}

__device__ inline Sum update_mean(T& mean, Sum mix, Sum value) {
    return store(mean, Sum(mean) + mix * (value - Sum(mean)));
}

// scalars: lr
extern "C" __global__ void sgd(const Entry only, const int64* table, int64 count) {
    update(only, reinterpret_cast<const Entry*>(table), count, [](Sum& w, Sum g, State, const Sum* n) {
        w -= n[0] * g;
    });
}

// scalars: lr, momentum
extern "C" __global__ void momentum(const Entry only, const int64* table, int64 count) {
    update(only, reinterpret_cast<const Entry*>(table), count, [](Sum& w, Sum g, State state, const Sum* n) {
        w += store(state(0), Sum(state(0)) * n[1] - n[0] * g);
    });
}

// scalars: rate, mix1, mix2, eps, decay
extern "C" __global__ void adam(const Entry only, const int64* table, int64 count) {
    update(only, reinterpret_cast<const Entry*>(table), count, [](Sum& w, Sum g, State state, const Sum* n) {
        Sum m = update_mean(state(0), n[1], g), v = update_mean(state(1), n[2], g * g);
        w = n[4] * w - n[0] * m / (sqrt(v) + n[3]);
    });
}

// scalars: those of adam, then the step's low and high bounds
extern "C" __global__ void bounded_adam(const Entry only, const int64* table, int64 count) {
    update(only, reinterpret_cast<const Entry*>(table), count, [](Sum& w, Sum g, State state, const Sum* n) {
        Sum m = update_mean(state(0), n[1], g), v = update_mean(state(1), n[2], g * g), largest = state(2);
        Sum step = n[0] / (sqrt(store(state(2), v <= largest ? largest : v)) + n[3]);
        if (step < n[5]) step = n[5];
        if (step > n[6]) step = n[6];
        w = n[4] * w - step * m;
    });
}

// scalars: lr, alpha, 1 - alpha, and eps inside and outside the root
extern "C" __global__ void rmsprop(const Entry only, const int64* table, int64 count) {
    update(only, reinterpret_cast<const Entry*>(table), count, [](Sum& w, Sum g, State state, const Sum* n) {
        Sum ms = store(state(0), n[1] * Sum(state(0)) + n[2] * g * g);
        w -= n[0] * g / (sqrt(ms + n[3]) + n[4]);
    });
}
