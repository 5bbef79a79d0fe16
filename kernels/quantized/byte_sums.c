#include "kernels/quantized/byte_sums.h"

FC_INLINE int32_t sum_words(vi32 words) {
    UNROLL
    for (int bytes = VECTOR_BYTES / 2; bytes >= 4; bytes /= 2) words += (vi32)swap_blocks((vu8)words, bytes);
    return words[0];
}

int32_t sum_codes(const real *words, int64_t count) {
    vi32 total = {0};
    for (int64_t at = 0; at < count; at += LANES)
        total += add_i16_pairs(multiply_byte_pairs(0x01010101 + (vi32){0}, (vi32)load_vector(words + at)));
    return sum_words(total);
}

// Sums some words of a row, and spills from those that need it.
FC_INLINE int32_t scan_words(real *words, int64_t count, spill **spills) {
    vi32 total = {0};
    for (int64_t first = 0; first < count; first += 64) {
        uint64_t large = 0;
        for (int64_t at = 0; at < min_i64(64, count - first); at += LANES) {
            const vi32 pairs = multiply_byte_pairs(0x01010101 + (vi32){0}, (vi32)load_vector(words + first + at));
            total += add_i16_pairs(pairs);
            large |= (uint64_t)lane_bits((vi32)((vu16)pairs + 128 > 256) != 0) << at;
        }
        for (; large; large &= large - 1, ++*spills) {
            const int64_t at = first + __builtin_ctzll(large);
            uint32_t word;
            memcpy(&word, words + at, 4);
            memcpy(words + at, &(uint32_t){word & 0x00FF00FF}, 4);
            memcpy(&(*spills)->codes, &(uint32_t){word & 0xFF00FF00}, 4);
            (*spills)->step = (uint32_t)at * PANEL * REAL_BYTES;
        }
    }
    return sum_words(total);
}

void scan_slab(const coded_product *job, const slab *s) {
    const int64_t steps = job->kind == SMALL_U8_WORDS ? INT8_PIECE : RUN;
    spill *spills = s->spills;
    int64_t *starts = s->spill_starts;
    *starts = 0;
    for (int64_t step = 0; job->kind != I8_WORDS && step < job->k; step += steps) {
        const int64_t count = ceil_div(min_i64(steps, job->k - step), 4);
        for (int64_t row = 0; row < s->rows; row++) {
            real *words = s->words + row * job->word_row + step / 4;
            const int32_t sum = job->kind == U8_WORDS ? sum_codes(words, count) : scan_words(words, count, &spills);
            s->scales[step / RUN * s->rows + row].excess += CODE_OFFSET * (uint32_t)sum;
            *++starts = spills - s->spills;
        }
    }
}

FC_NOINLINE void add_spills(const panel_product *p, const spill *spills, const int64_t *starts) {
    const int64_t rows = starts[0] < starts[p->rows] ? p->rows : 0;
    for (int64_t column = 0; column < p->columns; column += PANEL) {
        const char *b = (const char *)p->b + column / PANEL * p->b_panel;
        const spill *at = spills + starts[0];
        real *c = p->c + column;
        for (int64_t row = 0; row < rows; row++, c += SUMS_ROW) {
            vreal sums[PANEL_VECTORS];
            UNROLL
            for (int v = 0; v < PANEL_VECTORS; v++) sums[v] = load(c + v * LANES);
            for (const spill *end = spills + starts[row + 1]; at < end; at++) {
                const vreal codes = splat_step(SMALL_U8_WORDS, &at->codes);
                UNROLL
                for (int v = 0; v < PANEL_VECTORS; v++)
                    sums[v] =
                        add_step_product(SMALL_U8_WORDS, sums[v], codes, load_step(SMALL_U8_WORDS, b + at->step, 0, v));
            }
            UNROLL
            for (int v = 0; v < PANEL_VECTORS; v++) store(c + v * LANES, sums[v]);
        }
    }
}

void sum_run(const coded_product *job, const slab *s, int64_t column, int64_t columns, int64_t first, int64_t last,
             const panel_product *ending) {
    const int64_t row_bytes = job->packed ? round_up(job->k, 4) : job->k;
    const uint8_t *codes = job->codes + column * row_bytes;
    const bool streams = job->packed && s->rows <= STREAMED_ROWS;
    for (int64_t step = first; step < last; step += INT8_PIECE) {
        const int64_t depth = min_i64(INT8_PIECE, last - step);
        panel_product p = step + depth == last ? *ending : (panel_product){.c = ending->c, .c_row = ending->c_row};
        p.kind = job->kind, p.rows = s->rows, p.columns = round_up(columns, PANEL);
        p.a_row = job->word_row, p.b_panel = PANEL * row_bytes;
        p.a = s->words + step / 4, p.depth = ceil_div(depth, 4), p.adds = step > first;
        p.b = job->packed ? (const void *)(codes + step * PANEL) : s->panel;
        if (!job->packed)
            stage_codes(s->panel, codes + step, row_bytes, columns, depth);
        else
            p.fetch = streams ? fetch_streamed(&p)
                              : fetch_evenly((const real *)p.b + p.depth * PANEL,
                                             min_i64(INT8_PIECE, row_bytes) * PANEL, p.rows, p.depth);
        (streams ? stream_panels : multiply_panel)(&p);
        if (job->kind == SMALL_U8_WORDS) add_spills(&p, s->spills, s->spill_starts + step / INT8_PIECE * s->rows);
    }
}

fc_status multiply_bytes(coded_product job) {
    job.kind = CODE_OFFSET == 0 ? I8_WORDS : has_byte_dot() ? U8_WORDS : SMALL_U8_WORDS;
    job.word_row = padded_stride(ceil_div(job.k, 4));
    return multiply_slabs(job);
}
