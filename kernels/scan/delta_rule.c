// The gated delta rule, token by token. A column of the state depends on no other, so a strip of them stays in the L1
// cache for a chunk of tokens. One pass over it decays it, updates it, and reads it for this q and the next k.
#include "kernels/convert.h"
#include "kernels/routine.h"
#include "native/math/exp.h"

enum { Q, K, V, G, BETA, INITIAL, OUT, LAST };
enum { VECTORS = 2, STRIP = VECTORS * LANES, CHUNK = 16 };

typedef struct {
    const fc_frame *frame;
    int64_t parts;
} plan;

typedef struct {
    int64_t bytes, key_row, value_row;
    real *state; // [strip][key_dim][STRIP]
    real *q, *k, *v, *decays, *betas;
} workspace;

static workspace lay_out_workspace(const fc_delta_rule_params *p, char *memory) {
    workspace w = {0, round_up(p->key_dim, LANES), round_up(p->value_dim, STRIP)};
    w.state = place(memory, &w.bytes, w.value_row * p->key_dim * REAL_BYTES);
    w.q = place(memory, &w.bytes, CHUNK * w.key_row * REAL_BYTES);
    w.k = place(memory, &w.bytes, CHUNK * w.key_row * REAL_BYTES);
    w.v = place(memory, &w.bytes, CHUNK * w.value_row * REAL_BYTES);
    w.decays = place(memory, &w.bytes, CHUNK * REAL_BYTES);
    w.betas = place(memory, &w.bytes, CHUNK * REAL_BYTES);
    return w;
}

FC_INLINE real sum_squares(const real *x, int64_t count) {
    vreal squares = splat(0);
    for (int64_t at = 0; at < count; at += LANES) squares = mul_add(load(x + at), load(x + at), squares);
    return sum_lanes(squares);
}

FC_INLINE void scale_key(real *x, int64_t count, real factor) {
    for (int64_t at = 0; at < count; at += LANES) store(x + at, load(x + at) * factor);
}

static void read_key(const fc_delta_rule_params *p, real *to, const void *from, real factor) {
    if (p->key_dim % LANES) store(to + p->key_dim / LANES * LANES, splat(0));
    widen(p->dtype, to, from, p->key_dim);
    if (p->l2norm) {
        real squares = sum_squares(to, p->key_dim) + (real)1e-6;
        if (FC_UNLIKELY(squares == INFINITY)) {
            scale_key(to, p->key_dim, BY_TYPE(0x1p-80f, 0x1p-600));
            squares = sum_squares(to, p->key_dim);
        }
        factor /= BY_TYPE(sqrtf, sqrt)(squares);
    }
    scale_key(to, p->key_dim, factor);
}

// Columns [first, last) of some tokens of one head.
static void read_chunk(const fc_frame *frame, const workspace *w, int64_t token, int64_t count, int64_t head,
                       int64_t first, int64_t last) {
    const fc_delta_rule_params *p = frame->params;
    const int64_t size = dtype_size(p->dtype), key_bytes = p->key_dim * size;
    for (int64_t at = 0; at < count; at++, token++) {
        const int64_t key = (token * p->key_heads + head / (p->heads / p->key_heads)) * key_bytes,
                      row = token * p->heads + head;
        for (int slot = Q; slot <= K; slot++)
            fetch_run(operand(frame, slot), key + 2 * p->key_heads * key_bytes, key_bytes);
        fetch_run(operand(frame, V), ((row + 2 * p->heads) * p->value_dim + first) * size, (last - first) * size);
        read_key(p, w->q + at * w->key_row, (char *)operand(frame, Q) + key, (real)p->scale);
        read_key(p, w->k + at * w->key_row, (char *)operand(frame, K) + key, 1);
        widen(p->dtype, w->v + at * w->value_row + first,
              element_at(p->dtype, operand(frame, V), row * p->value_dim + first), last - first);
        w->decays[at] = load_one(p->gate_dtype, operand(frame, G), row);
        w->betas[at] = load_one(p->beta_dtype, operand(frame, BETA), row);
    }
    for (int64_t at = 0; at < count; at += LANES)
        store(w->decays + at, exponential(pad_tail(load(w->decays + at), min_i64(LANES, count - at), 0)));
}

// Each token's v becomes its result.
FC_NOINLINE void advance_strip(const workspace *w, int64_t depth, int64_t count, real *state, real *v) {
    vreal recalled[VECTORS] = {{0}};
    for (int64_t row = 0; row < depth; row++) {
        UNROLL
        for (int at = 0; at < VECTORS; at++)
            recalled[at] = mul_add(load(state + row * STRIP + at * LANES), splat(w->k[row]), recalled[at]);
    }
    for (int64_t token = 0; token < count; token++, v += w->value_row) {
        const real *q = w->q + token * w->key_row, *k = w->k + token * w->key_row,
                   *next = token + 1 < count ? k + w->key_row : k;
        const vreal decay = splat(w->decays[token]);
        vreal update[VECTORS], results[VECTORS];
        UNROLL
        for (int at = 0; at < VECTORS; at++) {
            update[at] = mul_add(-decay, recalled[at], load(v + at * LANES)) * w->betas[token];
            results[at] = recalled[at] = splat(0);
        }
        UNROLL_BY_4
        for (int64_t row = 0; row < depth; row++) {
            const vreal key = splat(k[row]), query = splat(q[row]), later = splat(next[row]);
            UNROLL
            for (int at = 0; at < VECTORS; at++) {
                const vreal s = mul_add(key, update[at], load(state + row * STRIP + at * LANES) * decay);
                store(state + row * STRIP + at * LANES, s);
                results[at] = mul_add(s, query, results[at]);
                recalled[at] = mul_add(s, later, recalled[at]);
            }
        }
        UNROLL
        for (int at = 0; at < VECTORS; at++) store(v + at * LANES, results[at]);
    }
}

// Between [key_dim][value_dim] and strips. With no `plain` to read, it gives zeros.
static void move_state(const fc_delta_rule_params *p, const workspace *w, real *plain, int64_t first, int64_t last,
                       bool out) {
    for (int64_t row = 0; row < p->key_dim; row++) {
        for (int64_t column = first; column < round_up(last, STRIP); column += LANES) {
            real *ours = w->state + (column / STRIP * p->key_dim + row) * STRIP + column % STRIP;
            const int64_t lanes = clamp_i64(last - column, 0, LANES), at = row * p->value_dim + column;
            if (!out) store(ours, plain && lanes ? load_some(REAL_DTYPE, plain, at, lanes) : splat(0));
            if (out && lanes) store_some(REAL_DTYPE, plain, at, lanes, load(ours));
        }
    }
}

static void scan_heads(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_frame *frame = job->frame;
    const fc_delta_rule_params *p = frame->params;
    const workspace w = lay_out_workspace(p, scratch);
    if (p->value_dim % STRIP) memset(w.v, 0, (size_t)(CHUNK * w.value_row) * REAL_BYTES);
    for (int64_t item = begin; item < end; item++) {
        const int64_t index = item / job->parts, head = index % p->heads, start = index / p->heads * p->length;
        const int64_t first = part_start(p->value_dim, job->parts, STRIP, item % job->parts);
        const int64_t last = part_start(p->value_dim, job->parts, STRIP, item % job->parts + 1),
                      state = index * p->key_dim * p->value_dim;
        move_state(p, &w, operand(frame, INITIAL) ? (real *)operand(frame, INITIAL) + state : NULL, first, last, false);
        for (int64_t token = start; token < start + p->length; token += CHUNK) {
            if (fc_interrupted()) return;
            const int64_t count = min_i64(CHUNK, start + p->length - token);
            read_chunk(frame, &w, token, count, head, first, last);
            for (int64_t column = first; column < last; column += STRIP)
                advance_strip(&w, p->key_dim, count, w.state + column * p->key_dim, w.v + column);
            for (int64_t at = 0; at < count; at++)
                narrow(
                    p->dtype,
                    element_at(p->dtype, operand(frame, OUT), ((token + at) * p->heads + head) * p->value_dim + first),
                    w.v + at * w.value_row + first, last - first);
        }
        if (frame->count > LAST) move_state(p, &w, (real *)operand(frame, LAST) + state, first, last, true);
    }
}

fc_status FC_NAME(delta_rule)(const fc_frame *frame) {
    const fc_delta_rule_params *p = frame->params;
    const int64_t heads = p->batch * p->heads,
                  parts = min_i64(ceil_div(fc_get_num_threads(), heads), ceil_div(p->value_dim, STRIP));
    return fc_parallel(scan_heads, &(plan){frame, parts}, heads * parts,
                       (double)(p->length + 2) * (100 + 2.0 * (double)(p->key_dim * p->value_dim / parts) / LANES),
                       lay_out_workspace(p, NULL).bytes);
}
