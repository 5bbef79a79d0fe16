// Elementwise arithmetic on integers, and logic on bools and on bits.
#include "kernels/integers/integers.h"
#include "native/error.h"
#include "native/indices.h"
#include "native/views.h"

typedef void block_function(void *out, const void *a, const void *b);

typedef struct {
    block_function *apply; // to SPAN_UNROLL_BYTES of each input
    int64_t size, out_size, inputs;
} loop;

static void apply_span(const span *s) {
    const loop l = *(const loop *)s->params;
    const int64_t block = SPAN_UNROLL_BYTES / l.size, second = l.inputs - 1;
    const char *a = s->in[0], *b = s->in[second];
    const int64_t a_step = SPAN_UNROLL_BYTES & s->advance[0], b_step = SPAN_UNROLL_BYTES & s->advance[second];
    char *out = s->out;
    int64_t left = s->count;
    for (; left >= block; left -= block, a += a_step, b += b_step, out += block * l.out_size) l.apply(out, a, b);
    if (!left) return;
    // The padding is no zero, which could be a divisor.
    char copies[3][SPAN_UNROLL_BYTES];
    memset(copies, 1, sizeof copies);
    memcpy(copies[0], a, (size_t)(left * l.size));
    memcpy(copies[1], b, (size_t)(left * l.size));
    l.apply(copies[2], copies[0], copies[1]);
    memcpy(out, copies[2], (size_t)(left * l.out_size));
}

#define DEFINE_BLOCK(name, T, Result, value)                                                                           \
    static void name(void *out, const void *first, const void *second) {                                               \
        typedef T LOOSE item;                                                                                          \
        typedef Result LOOSE result;                                                                                   \
        INDEPENDENT                                                                                                    \
        for (size_t at = 0; at < SPAN_UNROLL_BYTES / sizeof(T); at++) {                                                \
            __attribute__((unused)) const T a = ((const item *)first)[at], b = ((const item *)second)[at];             \
            ((result *)out)[at] = (Result)(value);                                                                     \
        }                                                                                                              \
    }

// Dividing the most negative value by -1 wraps, where the instruction would trap. Another thread may have written a
// zero since the divisors were checked. A float holds smaller quotients exactly, and has a vector division.
#define DEFINE_QUOTIENT(dtype, T, Wide, low)                                                                           \
    FC_INLINE Wide quotient_##dtype(T a, T b) {                                                                        \
        const bool negates = low < 0 && b == (T) - 1;                                                                  \
        const T divisor = (negates | (b == 0)) ? 1 : b;                                                                \
        const T whole = sizeof(T) <= 2    ? (T)(int32_t)((float)a / (float)divisor)                                    \
                        : dtype == FC_I32 ? (T)((double)a / (double)divisor)                                           \
                                          : a / divisor;                                                               \
        const T rest = (T)((Wide)a - (Wide)whole * (Wide)divisor);                                                     \
        const Wide floored = (Wide)whole - (low < 0 && ((rest != 0) & ((rest > 0) != (divisor > 0))));                 \
        return negates ? 0 - floored : floored;                                                                        \
    }

#define DEFINE_TYPE(dtype, T, Unsigned, Wide, low, high)                                                               \
    DEFINE_QUOTIENT(dtype, T, Wide, low)                                                                               \
    DEFINE_BLOCK(add_##dtype, T, T, (Wide)a + (Wide)b)                                                                 \
    DEFINE_BLOCK(sub_##dtype, T, T, (Wide)a - (Wide)b)                                                                 \
    DEFINE_BLOCK(mul_##dtype, T, T, (Wide)a *(Wide)b)                                                                  \
    DEFINE_BLOCK(neg_##dtype, T, T, 0 - (Wide)a)                                                                       \
    DEFINE_BLOCK(abs_##dtype, T, T, a > 0 || low == 0 ? (Wide)a : 0 - (Wide)a)                                         \
    DEFINE_BLOCK(maximum_##dtype, T, T, a > b ? a : b)                                                                 \
    DEFINE_BLOCK(minimum_##dtype, T, T, a < b ? a : b)                                                                 \
    DEFINE_BLOCK(floor_div_##dtype, T, T, quotient_##dtype(a, b))                                                      \
    DEFINE_BLOCK(rem_##dtype, T, T, (Wide)a - quotient_##dtype(a, b) * (Wide)b)                                        \
    DEFINE_BLOCK(eq_##dtype, T, uint8_t, a == b)                                                                       \
    DEFINE_BLOCK(ne_##dtype, T, uint8_t, a != b)                                                                       \
    DEFINE_BLOCK(lt_##dtype, T, uint8_t, a < b)                                                                        \
    DEFINE_BLOCK(le_##dtype, T, uint8_t, a <= b)                                                                       \
    DEFINE_BLOCK(gt_##dtype, T, uint8_t, a > b)                                                                        \
    DEFINE_BLOCK(ge_##dtype, T, uint8_t, a >= b)                                                                       \
    static bool has_zero_##dtype(const void *from, int64_t count) {                                                    \
        typedef T LOOSE item;                                                                                          \
        T found = 0;                                                                                                   \
        for (int64_t at = 0; at < count; at++) found |= ((const item *)from)[at] == 0;                                 \
        return found;                                                                                                  \
    }

#define LIST_TYPE(dtype, ...)                                                                                          \
    [dtype - FC_U8] = {has_zero_##dtype,                                                                               \
                       {[FC_FORMULA_ADD] = add_##dtype,                                                                \
                        [FC_FORMULA_SUB] = sub_##dtype,                                                                \
                        [FC_FORMULA_MUL] = mul_##dtype,                                                                \
                        [FC_FORMULA_NEG] = neg_##dtype,                                                                \
                        [FC_FORMULA_ABS] = abs_##dtype,                                                                \
                        [FC_FORMULA_MAXIMUM] = maximum_##dtype,                                                        \
                        [FC_FORMULA_MAXIMUM_PROPAGATE] = maximum_##dtype,                                              \
                        [FC_FORMULA_MINIMUM] = minimum_##dtype,                                                        \
                        [FC_FORMULA_MINIMUM_PROPAGATE] = minimum_##dtype,                                              \
                        [FC_FORMULA_FLOOR_DIV] = floor_div_##dtype,                                                    \
                        [FC_FORMULA_REM] = rem_##dtype,                                                                \
                        [FC_FORMULA_EQ] = eq_##dtype,                                                                  \
                        [FC_FORMULA_NE] = ne_##dtype,                                                                  \
                        [FC_FORMULA_LT] = lt_##dtype,                                                                  \
                        [FC_FORMULA_LE] = le_##dtype,                                                                  \
                        [FC_FORMULA_GT] = gt_##dtype,                                                                  \
                        [FC_FORMULA_GE] = ge_##dtype}},

EACH_INTEGER(DEFINE_TYPE)
DEFINE_BLOCK(both, uint8_t, uint8_t, (a != 0) & (b != 0))
DEFINE_BLOCK(either, uint8_t, uint8_t, (a | b) != 0)
DEFINE_BLOCK(differ, uint8_t, uint8_t, (a != 0) != (b != 0))
DEFINE_BLOCK(opposite, uint8_t, uint8_t, a == 0)
DEFINE_BLOCK(agree, uint8_t, uint8_t, (a != 0) == (b != 0))
DEFINE_BLOCK(lt_bool, uint8_t, uint8_t, (a == 0) & (b != 0))
DEFINE_BLOCK(le_bool, uint8_t, uint8_t, (a == 0) | (b != 0))
DEFINE_BLOCK(gt_bool, uint8_t, uint8_t, (a != 0) & (b == 0))
DEFINE_BLOCK(ge_bool, uint8_t, uint8_t, (a != 0) | (b == 0))

static const struct {
    bool (*has_zero)(const void *from, int64_t count);
    block_function *formulas[FC_FORMULA_COUNT];
} types[] = {[BOOL_ROW].formulas = {[FC_FORMULA_EQ] = agree,
                                    [FC_FORMULA_NE] = differ,
                                    [FC_FORMULA_LT] = lt_bool,
                                    [FC_FORMULA_LE] = le_bool,
                                    [FC_FORMULA_GT] = gt_bool,
                                    [FC_FORMULA_GE] = ge_bool},
             EACH_INTEGER(LIST_TYPE)};

// A shift by a negative count, or by all the bits or more, leaves just the sign.
#define DEFINE_BITWISE(dtype, T, Unsigned, Wide, low, high)                                                            \
    DEFINE_BLOCK(and_##dtype, T, T, a &b)                                                                              \
    DEFINE_BLOCK(or_##dtype, T, T, a | b)                                                                              \
    DEFINE_BLOCK(xor_##dtype, T, T, a ^ b)                                                                             \
    DEFINE_BLOCK(not_##dtype, T, T, ~a)                                                                                \
    DEFINE_BLOCK(left_##dtype, T, T, (Unsigned)b < 8 * sizeof(T) ? (Wide)a << b : 0)                                   \
    DEFINE_BLOCK(right_##dtype, T, T, (Unsigned)b < 8 * sizeof(T) ? a >> b : low < 0 ? a >> (8 * sizeof(T) - 1) : 0)
#define LIST_BITWISE(dtype, ...)                                                                                       \
    [dtype - FC_U8] = {and_##dtype, or_##dtype, xor_##dtype, not_##dtype, left_##dtype, right_##dtype},

EACH_INTEGER(DEFINE_BITWISE)

static bool holds_zero(fc_dtype dtype, const fc_buffer *b) {
    const int64_t size = dtype_size(dtype), last = b->view ? b->view->rank - 1 : 0;
    const int64_t run = !b->view ? b->bytes : b->view->strides[last] == size ? b->view->shape[last] * size : size;
    for (int64_t at = 0; at < b->bytes; at += run)
        if (types[dtype - FC_U8].has_zero(viewed_at(b, at), run / size)) return true;
    return false;
}

static fc_status apply_to_all(const fc_frame *frame, loop l, int64_t rank, const int64_t *shape,
                              const int64_t *broadcast, double cycles) {
    return for_each_span(frame,
                         &(elementwise){apply_span, &l, rank, shape, broadcast, {l.size, l.size}, l.out_size, cycles});
}

#define LIST_PREDICATE(name, inputs, cycles, predicate) predicate,

fc_status map_integers(const fc_frame *frame) {
    static const bool predicates[] = {FC_FORMULAS(LIST_PREDICATE)};
    const fc_map_params *p = frame->params;
    const int64_t formula = p->call.formula, size = dtype_size(p->call.dtype);
    const loop l = {types[type_row(p->call.dtype, p->from_bool)].formulas[formula], size,
                    predicates[formula] ? 1 : size, frame->count - 1};
    const bool divides = formula == FC_FORMULA_FLOOR_DIV || formula == FC_FORMULA_REM;
    if (!l.apply) return fc_fail(frame->error, FC_BAD_DTYPE, 0, "holds integers, expected floats");
    if (divides && holds_zero(p->call.dtype, &frame->buffers[1]))
        return fc_fail(frame->error, FC_BAD_VALUE, 1, "holds 0, expected integer divisors that are not zero");
    return apply_to_all(frame, l, p->rank, p->shape, p->broadcast, divides ? (double)size : traffic_cycles(3 * size));
}

fc_status FC_NAME(logical)(const fc_frame *frame) {
    static block_function *const blocks[] = {[FC_AND] = both, [FC_OR] = either, [FC_XOR] = differ, [FC_NOT] = opposite};
    const fc_logical_params *p = frame->params;
    return apply_to_all(frame, (loop){blocks[p->op], 1, 1, frame->count - 1}, p->rank, p->shape, p->broadcast,
                        traffic_cycles(3));
}

fc_status FC_NAME(bitwise)(const fc_frame *frame) {
    static block_function *const blocks[][FC_CONNECTIVES] = {EACH_INTEGER(LIST_BITWISE)};
    const fc_bitwise_params *p = frame->params;
    const int64_t size = dtype_size(p->dtype);
    return apply_to_all(frame, (loop){blocks[p->dtype - FC_U8][p->op], size, size, frame->count - 1}, p->rank, p->shape,
                        p->broadcast, traffic_cycles(3 * size));
}
