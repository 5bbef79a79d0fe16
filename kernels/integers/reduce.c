// Reductions and prefix sums of integers, along the middle axis of [outer, length, inner]. Any order gives the same
// result, so several axes are reduced one run at a time.
#include "kernels/integers/integers.h"
#include "kernels/move/strided_copy.h"
#include "native/views.h"

enum { COLUMNS = 1024, PIECE_BYTES = 1 << 16 };

// `length` rows of up to COLUMNS columns. The rows lie `inner` apart.
typedef void fold_function(void *to, const void *from, int64_t length, int64_t inner, int64_t columns);

#define DEFINE_FOLD(name, T, start, combined)                                                                          \
    static void name(void *to, const void *from, int64_t length, int64_t inner, int64_t columns) {                     \
        typedef T LOOSE item;                                                                                          \
        const item *row = from;                                                                                        \
        item *totals = to;                                                                                             \
        if (inner == 1) {                                                                                              \
            T total = start;                                                                                           \
            for (int64_t at = 0; at < length; at++) {                                                                  \
                const T x = row[at];                                                                                   \
                total = (T)(combined);                                                                                 \
            }                                                                                                          \
            *totals = total;                                                                                           \
            return;                                                                                                    \
        }                                                                                                              \
        for (int64_t at = 0; at < columns; at++) totals[at] = start;                                                   \
        for (; length > 0; length--, row += inner) {                                                                   \
            INDEPENDENT                                                                                                \
            for (int64_t at = 0; at < columns; at++) {                                                                 \
                const T x = row[at], total = totals[at];                                                               \
                totals[at] = (T)(combined);                                                                            \
            }                                                                                                          \
        }                                                                                                              \
    }

#define DEFINE_FIND(name, T, fold, beats)                                                                              \
    static void name(void *to, const void *from, int64_t length, int64_t inner, int64_t columns) {                     \
        typedef T LOOSE item;                                                                                          \
        const item *row = from;                                                                                        \
        T best[COLUMNS];                                                                                               \
        uint32_t places[COLUMNS];                                                                                      \
        places[0] = 0;                                                                                                 \
        if (inner == 1) {                                                                                              \
            fold(best, row, length, 1, 1);                                                                             \
            while (places[0] + 1 < length && row[places[0]] != best[0]) places[0]++;                                   \
        } else {                                                                                                       \
            for (int64_t at = 0; at < columns; at++) best[at] = row[at], places[at] = 0;                               \
            for (uint32_t step = 1; step < length; step++) {                                                           \
                row += inner;                                                                                          \
                for (int64_t at = 0; at < columns; at++) {                                                             \
                    const T x = row[at], old = best[at];                                                               \
                    places[at] = x beats old ? step : places[at];                                                      \
                    best[at] = x beats old ? x : old;                                                                  \
                }                                                                                                      \
            }                                                                                                          \
        }                                                                                                              \
        memcpy(to, places, (size_t)columns * sizeof *places);                                                          \
    }

#define DEFINE_TYPE(dtype, T, Unsigned, Wide, low, high)                                                               \
    DEFINE_FOLD(sum_##dtype, Unsigned, 0, total + x)                                                                   \
    DEFINE_FOLD(max_##dtype, T, low, x > total ? x : total)                                                            \
    DEFINE_FOLD(min_##dtype, T, high, x < total ? x : total)                                                           \
    DEFINE_FIND(argmax_##dtype, T, max_##dtype, >)                                                                     \
    DEFINE_FIND(argmin_##dtype, T, min_##dtype, <)                                                                     \
    static void cumsum_##dtype(void *to, const void *from, int64_t length, int64_t inner, int64_t columns) {           \
        typedef Unsigned LOOSE item;                                                                                   \
        const item *row = from;                                                                                        \
        item *sums = to;                                                                                               \
        if (inner == 1) {                                                                                              \
            Unsigned total = 0;                                                                                        \
            for (int64_t at = 0; at < length; at++) sums[at] = total += row[at];                                       \
            return;                                                                                                    \
        }                                                                                                              \
        memmove(to, from, (size_t)columns * sizeof(T));                                                                \
        for (; length > 1; length--, row += inner, sums += inner) {                                                    \
            INDEPENDENT                                                                                                \
            for (int64_t at = 0; at < columns; at++) sums[inner + at] = sums[at] + row[inner + at];                    \
        }                                                                                                              \
    }
#define LIST_TYPE(dtype, ...)                                                                                          \
    [dtype - FC_U8] = {sum_##dtype, max_##dtype, min_##dtype, argmax_##dtype, argmin_##dtype, cumsum_##dtype},

EACH_INTEGER(DEFINE_TYPE)
static const struct {
    fold_function *sum, *max, *min, *argmax, *argmin, *cumsum;
} types[] = {EACH_INTEGER(LIST_TYPE)};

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
            next.pieces = next.outer * inner < 16 * COLUMNS
                              ? clamp_i64(next.length * inner * next.size / PIECE_BYTES, 1, max_i64(next.length / 8, 1))
                              : 1;
            next.to = reduced || next.pieces > 1 ? halves[turn ^= 1] : out;
            status = run_pass(next);
            next.from = next.to;
        }
    } while (reduced && !status);
    return status;
}

fc_status reduce_integers(const fc_frame *frame) {
    const fc_reduce_params *p = frame->params;
    const fc_buffer *x = &frame->buffers[0], *out = &frame->buffers[1];
    const int64_t size = dtype_size(p->dtype), type = p->dtype - FC_U8, half = round_up(x->bytes / 2, CACHE_LINE);
    fold_function *fold = p->op == FC_SUM                      ? types[type].sum
                          : p->op == FC_MAX || p->op == FC_ANY ? types[type].max
                                                               : types[type].min;
    char *memory = fc_scratch(SCRATCH_SHARED, 2 * half + (x->view ? x->bytes : 0));
    fc_status status = !memory ? FC_NO_MEMORY : x->view ? copy_view(memory + 2 * half, x, size) : FC_OK;
    if (status) return status;
    const pass first = {fold, out->data, x->view ? memory + 2 * half : x->data, size, size, 1, 0, out->bytes / size,
                        1,    1};
    status = x->bytes ? reduce_axes(p, first, (char *[]){memory, memory + half}, out->data, x->bytes / size)
                      : run_pass(first);
    uint8_t *flags = out->data;
    for (int64_t at = 0, count = p->op >= FC_ANY ? out->bytes : 0; at < count; at++) flags[at] = flags[at] != 0;
    return status;
}

fc_status cumsum_integers(const fc_frame *frame) {
    const fc_cumsum_params *p = frame->params;
    const int64_t size = dtype_size(p->dtype);
    return run_pass((pass){types[p->dtype - FC_U8].cumsum, operand(frame, 1), operand(frame, 0), size, size, p->outer,
                           p->length, p->inner, p->length, 1});
}

fc_status find_extreme_integers(const fc_frame *frame) {
    const fc_arg_extreme_params *p = frame->params;
    fold_function *find = p->minimum ? types[p->dtype - FC_U8].argmin : types[p->dtype - FC_U8].argmax;
    return run_pass((pass){find, operand(frame, 1), operand(frame, 0), dtype_size(p->dtype), 4, p->outer, p->length,
                           p->inner, 1, 1});
}
