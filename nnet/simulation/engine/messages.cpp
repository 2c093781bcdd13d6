// The sum of a GauntNet block's messages and its gradient, on a CPU. It is `Messages._summed` in one pass over the
// edges, so no array of edges times channels leaves the first-level cache.
// messages.py defines REAL, the type; M, the number of harmonics; C, of edge channels; R, of radial channels;
// F, of filter channels; P, of product channels.
// Atoms have K components: 1 in the first block, where the target's do not depend on the direction, and otherwise M.
//
// Per edge, with its harmonics Y:  message = (1 + Y . target) * (Y . source) * (radial . weight), for each channel.
// A target receives the sum of Y * message. Each sum has one order, whatever the number of threads.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <new>
#include <numeric>

using real = REAL;
using std::int64_t;

struct Inputs {
    const real* harmonics;           // [targets * width, M]
    const real* radial;              // [targets * width, R], fading to zero at the cutoff
    const real* weight;              // [R, C]
    const real* at_target;           // [K, targets, C]
    const real* at_source;           // [sources, K, C]
    const int64_t* source;           // [targets, width]
    const int64_t* place_by_source;  // [targets, width], and -1 after a row's last edge
    int64_t targets, width, sources, components, threads;
};

struct Gradients {
    const real* by_sums;             // [M, targets, C]
    const real* weight_transposed;   // [C, R]
    const int64_t* place_by_target;  // [sources, source_width], and -1 after a row's last edge
    real* by_harmonics;
    real* by_radial;
    real* by_target;                 // these three are for later blocks only
    real* by_source;                 // [M, sources, C]
    real* by_edge_source;            // [targets * width, C]: room to work in
    int64_t source_width;
};

#ifdef __AVX512F__
constexpr int REGISTER = 64, ACCUMULATORS = 16;
#elif defined(__AVX__)
constexpr int REGISTER = 32, ACCUMULATORS = 8;
#else
constexpr int REGISTER = 16, ACCUMULATORS = 8;
#endif
constexpr int LANES = REGISTER / sizeof(real);
constexpr int PADDED_M = (M + LANES - 1) / LANES * LANES;

// A matrix by its strides.
struct Matrix {
    const real* values;
    int64_t row, column;
};

// `Rows` rows of a matrix product, with the sums in registers.
template <int Rows, int Columns, bool Add>
static inline void some_rows(Matrix a, int64_t depth, const real* b, real* out, int64_t out_row = Columns) {
    constexpr int lanes = std::gcd(Columns, LANES), vectors = std::gcd(Columns / lanes, ACCUMULATORS / Rows);
    typedef real vector __attribute__((vector_size(lanes * sizeof(real)), aligned(sizeof(real))));
    for (int first = 0; first < Columns; first += vectors * lanes) {
        vector sums[Rows][vectors] = {};
        for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 16
            for (int i = 0; i < Rows * vectors; ++i) {
                const int row = i / vectors, v = i % vectors;
                sums[row][v] += a.values[row * a.row + k * a.column] * *(const vector*)(b + k * Columns + first + v * lanes);
            }
        }
#pragma GCC unroll 16
        for (int i = 0; i < Rows * vectors; ++i) {
            const int row = i / vectors, v = i % vectors;
            vector* place = (vector*)(out + row * out_row + first + v * lanes);
            *place = Add ? *place + sums[row][v] : sums[row][v];
        }
    }
}

// out [rows, Columns] = a [rows, depth] . b [depth, Columns], or with `Add`, += that.
template <int Columns, bool Add = false, int Rows = (Columns > LANES ? 4 : 8)>
static inline void multiply(Matrix a, int64_t rows, int64_t depth, const real* b, real* out, int64_t out_row = Columns) {
    for (; rows >= Rows; rows -= Rows, a.values += Rows * a.row, out += Rows * out_row)
        some_rows<Rows, Columns, Add>(a, depth, b, out, out_row);
    if constexpr (Rows > 1) multiply<Columns, Add, Rows / 2>(a, rows, depth, b, out, out_row);
}

// Between one atom's [rows, Width] and an array of [rows, atoms, Width].
template <int Width = C>
static inline void load(const real* array, int64_t atoms, int64_t atom, int rows, real* own) {
    for (int m = 0; m < rows; ++m)
        for (int c = 0; c < Width; ++c) own[m * Width + c] = array[(m * atoms + atom) * Width + c];
}

template <int Width = C>
static inline void store(const real* own, int64_t atoms, int64_t atom, real* array) {
    for (int m = 0; m < M; ++m)
        for (int c = 0; c < Width; ++c) array[(m * atoms + atom) * Width + c] = own[m * Width + c];
}

static inline void transpose(const real* own, real* transposed) {
    for (int c = 0; c < C; ++c)
        for (int m = 0; m < M; ++m) transposed[c * PADDED_M + m] = own[m * C + c];
}

static inline int64_t count_edges(const int64_t* places, int64_t width) {
    return std::find(places, places + width, -1) - places;
}

// A thread's room for a row of edges, aligned to the registers.
struct Room {
    real* const values;
    explicit Room(int64_t size) : values(new (std::align_val_t(64)) real[size]()) {}
    ~Room() { operator delete[](values, std::align_val_t(64)); }
    operator real*() const { return values; }
};

// One target's edges: their harmonics, and the three factors of their messages, [edges, C], without the 1.
struct Row {
    int64_t first = 0, edges = 0;
    const real* y = nullptr;
    Room at_target, target, source, radial;

    explicit Row(int64_t width) : at_target(M * C), target(width * C), source(width * C), radial(width * C) {}

    void read(const Inputs& in, int64_t atom) {
        const int64_t K = in.components;
        first = atom * in.width;
        edges = count_edges(in.place_by_source + first, in.width);
        y = in.harmonics + first * M;
        load(in.at_target, in.targets, atom, K, at_target);
        multiply<C>({y, M, 1}, edges, K, at_target, target);
        multiply<C>({in.radial + first * R, R, 1}, edges, R, in.weight, radial);
        for (int64_t e = 0; e < edges; ++e)
            some_rows<1, C, false>({y + e * M, M, 1}, K, in.at_source + in.source[first + e] * K * C, source + e * C);
    }
};

extern "C" void forward(const Inputs& in, real* sums) {
#pragma omp parallel num_threads(in.threads)
    {
        Row row(in.width);
        Room messages(in.width * C), sum(M * C);
#pragma omp for schedule(static)
        for (int64_t atom = 0; atom < in.targets; ++atom) {
            row.read(in, atom);
#pragma omp simd
            for (int64_t i = 0; i < row.edges * C; ++i) messages[i] = (1 + row.target[i]) * row.source[i] * row.radial[i];
            multiply<C>({row.y, 1, M}, M, row.edges, messages, sum);
            store(sum, in.targets, atom, sums);
        }
    }
}

static void backward_at_targets(const Inputs& in, const Gradients& out) {
    const int64_t size = in.width * C;
    Row row(in.width);
    Room by_sum(M * C), by_at_target(M * C), transposed(C * PADDED_M), by_y(in.width * PADDED_M);
    Room messages(size), by_messages(size), by_target(size), by_radial(size), unused(size);
#pragma omp for schedule(static)
    for (int64_t atom = 0; atom < in.targets; ++atom) {
        row.read(in, atom);
        load(out.by_sums, in.targets, atom, M, by_sum);
        multiply<C>({row.y, M, 1}, row.edges, M, by_sum, by_messages);
        real* by_source = in.components > 1 ? out.by_edge_source + row.first * C : unused;
#pragma omp simd
        for (int64_t i = 0; i < row.edges * C; ++i) {
            const real ends = (1 + row.target[i]) * row.source[i], by_ends = by_messages[i] * row.radial[i];
            messages[i] = ends * row.radial[i];
            by_radial[i] = by_messages[i] * ends;
            by_target[i] = by_ends * row.source[i];
            by_source[i] = by_ends * (1 + row.target[i]);
        }
        multiply<R>({by_radial, C, 1}, row.edges, C, out.weight_transposed, out.by_radial + row.first * R);
        std::fill(out.by_radial + (row.first + row.edges) * R, out.by_radial + (row.first + in.width) * R, real(0));
        transpose(by_sum, transposed);
        multiply<PADDED_M>({messages, C, 1}, row.edges, C, transposed, by_y);
        if (in.components > 1) {
            transpose(row.at_target, transposed);
            multiply<PADDED_M, true>({by_target, C, 1}, row.edges, C, transposed, by_y);
            multiply<C>({row.y, 1, M}, M, row.edges, by_target, by_at_target);
            store(by_at_target, in.targets, atom, out.by_target);
        }
        for (int64_t e = 0; e < in.width; ++e)
            for (int m = 0; m < M; ++m) out.by_harmonics[(row.first + e) * M + m] = e < row.edges ? by_y[e * PADDED_M + m] : 0;
    }
}

static void backward_at_sources(const Inputs& in, const Gradients& out) {
    const int64_t width = out.source_width;
    Room y(width * M), by_source(width * C), sum(M * C), transposed(C * PADDED_M), by_y(width * PADDED_M);
#pragma omp for schedule(static)
    for (int64_t atom = 0; atom < in.sources; ++atom) {
        const int64_t* places = out.place_by_target + atom * width;
        const int64_t edges = count_edges(places, width);
        for (int64_t e = 0; e < edges; ++e) {
            for (int m = 0; m < M; ++m) y[e * M + m] = in.harmonics[places[e] * M + m];
            for (int c = 0; c < C; ++c) by_source[e * C + c] = out.by_edge_source[places[e] * C + c];
        }
        multiply<C>({y, 1, M}, M, edges, by_source, sum);
        store(sum, in.sources, atom, out.by_source);
        transpose(in.at_source + atom * M * C, transposed);
        multiply<PADDED_M>({by_source, C, 1}, edges, C, transposed, by_y);
        for (int64_t e = 0; e < edges; ++e)
            for (int m = 0; m < M; ++m) out.by_harmonics[places[e] * M + m] += by_y[e * PADDED_M + m];
    }
}

extern "C" void backward(const Inputs& in, const Gradients& out) {
#pragma omp parallel num_threads(in.threads)
    {
        backward_at_targets(in, out);
        if (in.components > 1) backward_at_sources(in, out);
    }
}

// The sum of `Filter`: a target receives weights[edge, f] * sent[source, m, f].
struct FilterInputs {
    const real* sent;                // [sources, M, F]
    const real* weights;             // [targets * width, F]
    const int64_t* source;
    const int64_t* place_by_source;
    int64_t targets, width, sources, threads;
};

struct FilterGradients {
    const real* by_sums;             // [targets, M, F]
    const int64_t* place_by_target;
    real* by_sent;
    real* by_weights;
    int64_t source_width;
};

constexpr int FILTER_LANES = std::gcd(F, LANES);
typedef real Channels __attribute__((vector_size(FILTER_LANES * sizeof(real)), aligned(sizeof(real))));

// out [M, F] = the sum over a row of edges of weights(e) [F] * values(e) [M, F].
template <typename Weights, typename Values>
static inline void weighted_sum(int64_t edges, Weights weights, Values values, real* out) {
    for (int f = 0; f < F; f += FILTER_LANES) {
        Channels sums[M] = {};
        for (int64_t e = 0; e < edges; ++e) {
            const Channels weight = *(const Channels*)(weights(e) + f);
            const real* own = values(e) + f;
#pragma GCC unroll 16
            for (int m = 0; m < M; ++m) sums[m] += weight * *(const Channels*)(own + m * F);
        }
        for (int m = 0; m < M; ++m) *(Channels*)(out + m * F + f) = sums[m];
    }
}

extern "C" void filter_forward(const FilterInputs& in, real* sums) {
#pragma omp parallel for schedule(static) num_threads(in.threads)
    for (int64_t atom = 0; atom < in.targets; ++atom) {
        const int64_t first = atom * in.width;
        weighted_sum(
            count_edges(in.place_by_source + first, in.width),
            [&](int64_t e) { return in.weights + (first + e) * F; },
            [&](int64_t e) { return in.sent + in.source[first + e] * M * F; },
            sums + atom * M * F);
    }
}

extern "C" void filter_backward(const FilterInputs& in, const FilterGradients& out) {
#pragma omp parallel num_threads(in.threads)
    {
#pragma omp for schedule(static) nowait
        for (int64_t atom = 0; atom < in.targets; ++atom) {
            const int64_t first = atom * in.width, edges = count_edges(in.place_by_source + first, in.width);
            const real* by_sum = out.by_sums + atom * M * F;
            for (int64_t e = first; e < first + edges; ++e)
                for (int f = 0; f < F; f += FILTER_LANES) {
                    const real* sent = in.sent + in.source[e] * M * F;
                    Channels sum = {};
                    for (int m = 0; m < M; ++m) sum += *(const Channels*)(by_sum + m * F + f) * *(const Channels*)(sent + m * F + f);
                    *(Channels*)(out.by_weights + e * F + f) = sum;
                }
            std::fill(out.by_weights + (first + edges) * F, out.by_weights + (first + in.width) * F, real(0));
        }
#pragma omp for schedule(static)
        for (int64_t atom = 0; atom < in.sources; ++atom) {
            const int64_t* places = out.place_by_target + atom * out.source_width;
            weighted_sum(
                count_edges(places, out.source_width),
                [&](int64_t e) { return in.weights + places[e] * F; },
                [&](int64_t e) { return out.by_sums + places[e] / in.width * M * F; },
                out.by_sent + atom * M * F);
        }
    }
}

// `Products._product`, an atom at a time, so that its values on the grid stay in the first-level cache.
struct GauntInputs {
    const real* factors;             // [M, atoms, 2 * P]
    Matrix to_grid, from_grid;       // [points, M] and [M, points]
    int64_t atoms, points, threads;
};

static inline Matrix transposed(Matrix a) { return {a.values, a.column, a.row}; }

extern "C" void gaunt_forward(const GauntInputs& in, real* products) {
#pragma omp parallel num_threads(in.threads)
    {
        Room own(M * 2 * P), factors(in.points * 2 * P), product(in.points * P);
#pragma omp for schedule(static)
        for (int64_t atom = 0; atom < in.atoms; ++atom) {
            load<2 * P>(in.factors, in.atoms, atom, M, own);
            multiply<2 * P>(in.to_grid, in.points, M, own, factors);
            for (int64_t point = 0; point < in.points; ++point) {
                const real* a = factors + point * 2 * P;
#pragma omp simd
                for (int c = 0; c < P; ++c) product[point * P + c] = a[c] * a[P + c];
            }
            multiply<P>(in.from_grid, M, in.points, product, own);
            store<P>(own, in.atoms, atom, products);
        }
    }
}

extern "C" void gaunt_backward(const GauntInputs& in, const real* by_products, real* by_factors) {
#pragma omp parallel num_threads(in.threads)
    {
        Room own(M * 2 * P), factors(in.points * 2 * P), by_product(in.points * P);
#pragma omp for schedule(static)
        for (int64_t atom = 0; atom < in.atoms; ++atom) {
            load<2 * P>(in.factors, in.atoms, atom, M, own);
            multiply<2 * P>(in.to_grid, in.points, M, own, factors);
            load<P>(by_products, in.atoms, atom, M, own);
            multiply<P>(transposed(in.from_grid), in.points, M, own, by_product);
            for (int64_t point = 0; point < in.points; ++point) {  // each factor gives way to its gradient
                real* a = factors + point * 2 * P;
#pragma omp simd
                for (int c = 0; c < P; ++c) {
                    const real by = by_product[point * P + c], first = a[c];
                    a[c] = by * a[P + c];
                    a[P + c] = by * first;
                }
            }
            multiply<2 * P>(transposed(in.to_grid), M, in.points, factors, own);
            store<2 * P>(own, in.atoms, atom, by_factors);
        }
    }
}

// A batch of matrix products, with any strides, into a contiguous array.
struct Product {
    Matrix a, b;
    int64_t a_batch, b_batch, batches, rows, depth, columns, threads;
    real* out;
};

// Some rows and `count` columns of the product, in panels as wide as fit.
template <int Columns>
static inline void panels(const Product& p, Matrix a, int64_t rows, const real* b, int64_t count, real* panel, real* out) {
    for (; count >= Columns; count -= Columns, b += Columns * p.b.column, out += Columns) {
        for (int64_t k = 0; k < p.depth; ++k) {
            if (p.b.column == 1) std::memcpy(panel + k * Columns, b + k * p.b.row, Columns * sizeof(real));
            else for (int c = 0; c < Columns; ++c) panel[k * Columns + c] = b[k * p.b.row + c * p.b.column];
        }
        multiply<Columns>(a, rows, p.depth, panel, out, p.columns);
    }
    if constexpr (Columns > 1) panels<Columns / 2>(p, a, rows, b, count, panel, out);
}

// The atoms' own matrix products are thin. torch's BLAS runs them at half this speed on AMD's processors.
extern "C" void product(const Product& p) {
    constexpr int64_t ROWS = 512, COLUMNS = 512;
#pragma omp parallel num_threads(p.threads)
    {
        Room panel(p.depth * 4 * LANES);
#pragma omp for collapse(3) schedule(static)
        for (int64_t batch = 0; batch < p.batches; ++batch)
            for (int64_t row = 0; row < p.rows; row += ROWS)
                for (int64_t column = 0; column < p.columns; column += COLUMNS) {
                    const Matrix a{p.a.values + batch * p.a_batch + row * p.a.row, p.a.row, p.a.column};
                    const real* b = p.b.values + batch * p.b_batch + column * p.b.column;
                    real* out = p.out + (batch * p.rows + row) * p.columns + column;
                    panels<4 * LANES>(p, a, std::min(ROWS, p.rows - row), b, std::min(COLUMNS, p.columns - column), panel, out);
                }
    }
}
