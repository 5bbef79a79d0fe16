// A product as a GPU's matrix unit adds it up. Every step is exact in f64, so all instruction sets give the same bits.
#include "kernels/routine.h"

enum { A, B, C, OUT };
enum { TILE = 32, VECTORS = TILE / LANES };

// A factor's power is 2 to the exponent of its encoding. That of a zero is 0, so that it decides no alignment.
typedef struct {
    double a[TILE][FC_MOST_TERMS_IN_A_STEP], a_powers[TILE][FC_MOST_TERMS_IN_A_STEP];
    vreal b[VECTORS][FC_MOST_TERMS_IN_A_STEP], b_powers[VECTORS][FC_MOST_TERMS_IN_A_STEP];
    vreal chain[TILE][VECTORS];
    float split[TILE][TILE], total[TILE][TILE];
} workspace;

typedef struct {
    const fc_matrix_unit_params *p;
    const char *a, *b;
    int64_t rows, columns;
} tile;

static double two_to(int64_t exponent) { return ldexp(1, (int)exponent); }

FC_INLINE double read_float(const char *array, int64_t at) {
    float value;
    memcpy(&value, array + at * 4, 4);
    return value;
}

// An infinity or a NaN counts as a zero here, and then spreads by the rules of IEEE arithmetic.
FC_INLINE vreal powers_of(vreal x, double least) {
    const vreal power = (vreal)((vbits)x & (vbits)splat(INFINITY));
    return keep_where((x != 0) & (power < INFINITY), greater_of(power, splat(least)));
}

FC_INLINE vreal toward_zero(vreal x) { return flip_sign(round_down(absolute(x)), sign_of(x)); }

static void read_factors(const tile *t, workspace *w, int64_t first, int64_t terms) {
    const fc_matrix_unit_params *p = t->p;
    const double a_least = two_to(p->a_least_exponent), b_least = two_to(p->b_least_exponent);
    for (int64_t row = 0; row < t->rows; row++) {
        for (int64_t term = 0; term < round_up(terms, LANES); term++)
            w->a[row][term] = term < terms ? read_float(t->a, row * p->k + first + term) : 0;
        for (int64_t term = 0; term < terms; term += LANES)
            store(&w->a_powers[row][term], powers_of(load(&w->a[row][term]), a_least));
    }
    for (int64_t column = 0; column < t->columns; column += LANES)
        for (int64_t term = 0; term < terms; term++) {
            vreal values = {0};
            for (int64_t lane = 0; lane < min_i64(LANES, t->columns - column); lane++)
                values[lane] = read_float(t->b, (first + term) * p->n + column + lane);
            w->b[column / LANES][term] = values;
            w->b_powers[column / LANES][term] = powers_of(values, b_least);
        }
}

// Adds the terms from `first` to `end` to the chains, a block at a time.
static void run_chains(const tile *t, workspace *w, int64_t first, int64_t end) {
    const fc_matrix_unit_params *p = t->p;
    const double window = two_to(p->window), below_window = 1 / window, kept = two_to(p->kept), below_kept = 1 / kept;
    const double least_top = two_to(p->least_top_exponent), least_sum = two_to(p->sum_least_exponent);
    const double too_large = two_to(2 - p->sum_least_exponent);
    for (int64_t at = first; at < end && !fc_interrupted(); at += p->block) {
        const int64_t terms = min_i64(p->block, end - at);
        read_factors(t, w, at, terms);
        for (int64_t row = 0; row < t->rows; row++)
            for (int64_t v = 0; v * LANES < t->columns; v++) {
                const vreal before = w->chain[row][v];
                vreal top = greater_of(powers_of(before, least_sum), splat(least_top));
                for (int64_t term = 0; term < terms; term++)
                    top = greater_of(w->a_powers[row][term] * w->b_powers[v][term], top);
                const vreal up = window / top;
                vreal sum = toward_zero(before * up);
                for (int64_t term = 0; term < terms; term++) sum += toward_zero(w->a[row][term] * w->b[v][term] * up);
                sum *= top * below_window;
                const vreal spacing = greater_of(powers_of(sum, least_sum), splat(least_sum)) * below_kept;
                sum = (p->rounds ? round_even(sum / spacing) : toward_zero(sum / spacing)) * spacing + 0.0;
                w->chain[row][v] = choose(absolute(sum) >= too_large, flip_sign(splat(INFINITY), sign_of(sum)), sum);
            }
    }
}

#define EACH_ELEMENT(t)                                                                                                \
    for (int64_t row = 0; row < (t).rows; row++)                                                                       \
        for (int64_t column = 0; column < (t).columns; column++)

static void multiply_tiles(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_frame *frame = job;
    const fc_matrix_unit_params *p = frame->params;
    const int64_t down = ceil_div(p->m, TILE), across = ceil_div(p->n, TILE), k = max_i64(p->k, 1);
    workspace *w = scratch;
    for (int64_t item = begin; item < end; item++) {
        const int64_t matrix = item / (down * across), top = item / across % down * TILE, left = item % across * TILE;
        const int64_t corner = (matrix * p->m + top) * p->n + left;
        const tile t = {p, (const char *)operand(frame, A) + (matrix * p->m + top) * p->k * 4,
                        (const char *)operand(frame, B) + (matrix * p->k * p->n + left) * 4, min_i64(TILE, p->m - top),
                        min_i64(TILE, p->n - left)};
        memset(w->chain, 0, (size_t)t.rows * sizeof w->chain[0]);
        EACH_ELEMENT(t) {
            w->chain[row][column / LANES][column % LANES] = read_float(operand(frame, C), corner + row * p->n + column);
            w->split[row][column] = w->total[row][column] = 0;
        }
        for (int64_t start = 0; start < k; start += p->split_terms) {
            const int64_t stop = min_i64(start + p->split_terms, k);
            for (int64_t at = start; at < stop; at += p->chain_terms) {
                run_chains(&t, w, at, min_i64(at + p->chain_terms, min_i64(stop, p->k)));
                EACH_ELEMENT(t) w->split[row][column] += (float)w->chain[row][column / LANES][column % LANES];
                memset(w->chain, 0, (size_t)t.rows * sizeof w->chain[0]);
            }
            EACH_ELEMENT(t) w->total[row][column] += w->split[row][column], w->split[row][column] = 0;
        }
        EACH_ELEMENT(t) {
            const float sum = w->total[row][column], plain = sum == sum ? sum : NAN;
            memcpy((char *)operand(frame, OUT) + (corner + row * p->n + column) * 4, &plain, 4);
        }
    }
}

fc_status FC_NAME(matrix_unit)(const fc_frame *frame) {
    const fc_matrix_unit_params *p = frame->params;
    const double terms = (double)(min_i64(p->m, TILE) * min_i64(p->n + LANES, TILE)) * (double)(p->k + 1);
    return fc_parallel(multiply_tiles, frame, p->matrices * ceil_div(p->m, TILE) * ceil_div(p->n, TILE),
                       4 * terms / LANES, sizeof(workspace));
}
