// Reductions and prefix sums of integers, along the middle axis of [outer, length, inner]. Any order gives the same
// result, so several axes are reduced one run at a time.
#include "kernels/integers/integers.h"
#include "kernels/move/strided_copy.h"
#include "native/views.h"

enum { COLUMNS = 1024, PIECE_BYTES = 1 << 16, SHORTEST_PIECE = 8 };

// `length` rows of up to COLUMNS columns. The rows lie `inner` apart.
typedef void fold_function(void *to, const void *from, int64_t length, int64_t inner, int64_t columns);

// How an element is read.
#define AS_IS(x) (x)
#define AS_BOOL(x) ((x) != 0)

#define DEFINE_FOLD(name, T, read, Total, start, combined)                                                             \
    static void name(void *to, const void *from, int64_t length, int64_t inner, int64_t columns) {                     \
        typedef T LOOSE item;                                                                                          \
        typedef Total LOOSE result;                                                                                    \
        const item *row = from;                                                                                        \
        result *totals = to;                                                                                           \
        if (inner == 1) {                                                                                              \
            Total total = start;                                                                                       \
            for (int64_t at = 0; at < length; at++) {                                                                  \
                const Total x = (Total)read(row[at]);                                                                  \
                total = (Total)(combined);                                                                             \
            }                                                                                                          \
            *totals = total;                                                                                           \
            return;                                                                                                    \
        }                                                                                                              \
        for (int64_t at = 0; at < columns; at++) totals[at] = start;                                                   \
        for (; length > 0; length--, row += inner) {                                                                   \
            INDEPENDENT                                                                                                \
            for (int64_t at = 0; at < columns; at++) {                                                                 \
                const Total x = (Total)read(row[at]), total = totals[at];                                              \
                totals[at] = (Total)(combined);                                                                        \
            }                                                                                                          \
        }                                                                                                              \
    }

#define DEFINE_FIND(name, T, read, fold, beats)                                                                        \
    static void name(void *to, const void *from, int64_t length, int64_t inner, int64_t columns) {                     \
        typedef T LOOSE item;                                                                                          \
        const item *row = from;                                                                                        \
        T best[COLUMNS];                                                                                               \
        uint32_t places[COLUMNS];                                                                                      \
        places[0] = 0;                                                                                                 \
        if (inner == 1) {                                                                                              \
            fold(best, row, length, 1, 1);                                                                             \
            while (places[0] + 1 < length && read(row[places[0]]) != read(best[0])) places[0]++;                       \
        } else {                                                                                                       \
            for (int64_t at = 0; at < columns; at++) best[at] = read(row[at]), places[at] = 0;                         \
            for (uint32_t step = 1; step < length; step++) {                                                           \
                row += inner;                                                                                          \
                for (int64_t at = 0; at < columns; at++) {                                                             \
                    const T x = read(row[at]), old = best[at];                                                         \
                    places[at] = x beats old ? step : places[at];                                                      \
                    best[at] = x beats old ? x : old;                                                                  \
                }                                                                                                      \
            }                                                                                                          \
        }                                                                                                              \
        memcpy(to, places, (size_t)columns * sizeof *places);                                                          \
    }

// `Total` is unsigned, so that it wraps.
#define DEFINE_SUMS(name, T, read, Total)                                                                              \
    DEFINE_FOLD(sum_##name, T, read, Total, 0, total + x)                                                              \
    static void cumsum_##name(void *to, const void *from, int64_t length, int64_t inner, int64_t columns) {            \
        typedef T LOOSE item;                                                                                          \
        typedef Total LOOSE result;                                                                                    \
        const item *row = from;                                                                                        \
        result *sums = to;                                                                                             \
        if (inner == 1) {                                                                                              \
            Total total = 0;                                                                                           \
            for (int64_t at = 0; at < length; at++) sums[at] = total += (Total)read(row[at]);                          \
            return;                                                                                                    \
        }                                                                                                              \
        for (int64_t at = 0; at < columns; at++) sums[at] = (Total)read(row[at]);                                      \
        for (; length > 1; length--, row += inner, sums += inner) {                                                    \
            INDEPENDENT                                                                                                \
            for (int64_t at = 0; at < columns; at++) sums[inner + at] = sums[at] + (Total)read(row[inner + at]);       \
        }                                                                                                              \
    }

#define DEFINE_TYPE(dtype, T, Unsigned, Wide, low, high)                                                               \
    DEFINE_SUMS(dtype, T, AS_IS, Unsigned)                                                                             \
    DEFINE_SUMS(wide_##dtype, T, AS_IS, uint64_t)                                                                      \
    DEFINE_FOLD(max_##dtype, T, AS_IS, T, low, x > total ? x : total)                                                  \
    DEFINE_FOLD(min_##dtype, T, AS_IS, T, high, x < total ? x : total)                                                 \
    DEFINE_FIND(argmax_##dtype, T, AS_IS, max_##dtype, >)                                                              \
    DEFINE_FIND(argmin_##dtype, T, AS_IS, min_##dtype, <)

#define LIST_TYPE(dtype, ...)                                                                                          \
    [dtype - FC_U8] = {{sum_##dtype, sum_wide_##dtype},                                                                \
                       {cumsum_##dtype, cumsum_wide_##dtype},                                                          \
                       max_##dtype,                                                                                    \
                       min_##dtype,                                                                                    \
                       argmax_##dtype,                                                                                 \
                       argmin_##dtype},

EACH_INTEGER(DEFINE_TYPE)
DEFINE_SUMS(bool, uint8_t, AS_BOOL, uint64_t)
DEFINE_FIND(argmax_bool, uint8_t, AS_BOOL, max_FC_U8, >)
DEFINE_FIND(argmin_bool, uint8_t, AS_BOOL, min_FC_U8, <)

static const struct {
    fold_function *sum[2], *cumsum[2]; // by `widens`
    fold_function *max, *min, *argmax, *argmin;
} types[] = {[BOOL_ROW] = {{NULL, sum_bool}, {NULL, cumsum_bool}, NULL, NULL, argmax_bool, argmin_bool},
             EACH_INTEGER(LIST_TYPE)};

// A result has `kept` rows for each of `pieces` of the length.
typedef struct {
    fold_function *fold;
    char *to;
    const char *from;
    int64_t size, out_size, outer, length, inner, kept, pieces;
} pass;

static void fold_blocks(const void *context, int64_t begin, int64_t end, void *scratch) {
    const pass p = *(const pass *)context;
    const int64_t blocks = ceil_div(p.inner, COLUMNS);
    int64_t column = begin % blocks * COLUMNS, piece = begin / blocks % p.pieces, outer = begin / blocks / p.pieces;
    for (int64_t item = begin; item < end; item++) {
        const int64_t first = part_start(p.length, p.pieces, 1, piece),
                      last = part_start(p.length, p.pieces, 1, piece + 1);
        p.fold(p.to + ((outer * p.pieces + piece) * p.kept * p.inner + column) * p.out_size,
               p.from + ((outer * p.length + first) * p.inner + column) * p.size, last - first, p.inner,
               min_i64(COLUMNS, p.inner - column));
        if ((column += COLUMNS) < p.inner) continue;
        column = 0;
        if (++piece == p.pieces) piece = 0, outer++;
    }
}

static fc_status run_pass(pass p) {
    const int64_t bytes = p.length / p.pieces * min_i64(p.inner, COLUMNS) * p.size;
    return fc_parallel(fold_blocks, &p, p.outer * p.pieces * ceil_div(p.inner, COLUMNS), 10 + traffic_cycles(2 * bytes),
                       0);
}

static fc_status copy_view(char *to, const fc_buffer *from, int64_t size) {
    walk space = {0};
    for (int64_t axis = 0, bytes = from->bytes; axis < from->view->rank; axis++) {
        bytes /= from->view->shape[axis];
        walk_append(&space, (walk_axis){from->view->shape[axis], {[TO] = bytes, [FROM] = from->view->strides[axis]}});
    }
    return copy_strided(to, from->data, &space, size);
}

// Passes take turns to write to the two halves of `memory`, and the last writes the result.
static fc_status reduce_axes(const fc_reduce_params *p, pass next, char *const halves[2], void *out, int64_t count) {
    int64_t reduced = 0;
    for (int64_t axis = 0; axis < p->rank; axis++)
        reduced |= (int64_t)(p->reduced >> axis & 1 && p->shape[axis] != 1) << axis;
    fc_status status = FC_OK;
    int64_t axis = p->rank - 1, inner = 1, turn = 0;
    do {
        int64_t length = 1;
        for (; axis >= 0 && !(reduced >> axis & 1); axis--) inner *= p->shape[axis];
        for (; axis >= 0 && (reduced >> axis & 1 || p->shape[axis] == 1); axis--) length *= p->shape[axis];
        reduced &= (INT64_C(1) << (axis + 1)) - 1;
        next.outer = count / (length * inner), next.inner = inner, count /= length;
        // A long axis is first cut into pieces, for the threads.
        for (next.length = length, next.pieces = 0; !status && next.pieces != 1; next.length = next.pieces) {
            next.pieces = next.outer * inner < 16 * COLUMNS ? clamp_i64(next.length * inner * next.size / PIECE_BYTES,
                                                                        1, max_i64(next.length / SHORTEST_PIECE, 1))
                                                            : 1;
            next.to = reduced || next.pieces > 1 ? halves[turn ^= 1] : out;
            status = run_pass(next);
            next.from = next.to, next.size = next.out_size;
            if (p->widens) next.fold = sum_FC_U64;
        }
    } while (reduced && !status);
    return status;
}

// The first pass leaves the most: an element for each piece of the last run of reduced axes.
static int64_t most_partial_results(const fc_reduce_params *p, int64_t count) {
    if (!count) return 0;
    int64_t axis = p->rank - 1, length = 1;
    while (axis >= 0 && !(p->reduced >> axis & 1 && p->shape[axis] != 1)) axis--;
    for (; axis >= 0 && (p->reduced >> axis & 1 || p->shape[axis] == 1); axis--) length *= p->shape[axis];
    return count / length * max_i64(length / SHORTEST_PIECE, 1);
}

fc_status reduce_integers(const fc_frame *frame) {
    const fc_reduce_params *p = frame->params;
    const fc_buffer *x = &frame->buffers[0], *out = &frame->buffers[1];
    const int64_t size = dtype_size(p->dtype), out_size = p->widens ? 8 : size, type = type_row(p->dtype, p->from_bool);
    const int64_t half = round_up(most_partial_results(p, x->bytes / size) * out_size, CACHE_LINE);
    fold_function *fold = p->op == FC_SUM                      ? types[type].sum[p->widens]
                          : p->op == FC_MAX || p->op == FC_ANY ? types[type].max
                                                               : types[type].min;
    char *memory = fc_scratch(SCRATCH_SHARED, 2 * half + (x->view ? x->bytes : 0));
    fc_status status = !memory ? FC_NO_MEMORY : x->view ? copy_view(memory + 2 * half, x, size) : FC_OK;
    if (status) return status;
    const pass first = {
        fold, out->data, x->view ? memory + 2 * half : x->data, size, out_size, 1, 0, out->bytes / out_size, 1, 1};
    status = x->bytes ? reduce_axes(p, first, (char *[]){memory, memory + half}, out->data, x->bytes / size)
                      : run_pass(first);
    uint8_t *flags = out->data;
    for (int64_t at = 0, count = p->op >= FC_ANY ? out->bytes : 0; at < count; at++) flags[at] = flags[at] != 0;
    return status;
}

fc_status cumsum_integers(const fc_frame *frame) {
    const fc_cumsum_params *p = frame->params;
    const int64_t size = dtype_size(p->dtype);
    return run_pass((pass){types[type_row(p->dtype, p->from_bool)].cumsum[p->widens], operand(frame, 1),
                           operand(frame, 0), size, p->widens ? 8 : size, p->outer, p->length, p->inner, p->length, 1});
}

fc_status find_extreme_integers(const fc_frame *frame) {
    const fc_arg_extreme_params *p = frame->params;
    const int64_t type = type_row(p->dtype, p->from_bool);
    fold_function *find = p->minimum ? types[type].argmin : types[type].argmax;
    return run_pass((pass){find, operand(frame, 1), operand(frame, 0), dtype_size(p->dtype), 4, p->outer, p->length,
                           p->inner, 1, 1});
}
