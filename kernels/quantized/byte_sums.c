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
FC_INLINE int32_t scan_words(real *words, int64_t count, spill *spills, spill_list *list) {
    vi32 total = {0};
    list->begin = spills;
    for (int64_t first = 0; first < count; first += 64) {
        uint64_t large = 0;
        for (int64_t at = 0; at < min_i64(64, count - first); at += LANES) {
            const vi32 pairs = multiply_byte_pairs(0x01010101 + (vi32){0}, (vi32)load_vector(words + first + at));
            total += add_i16_pairs(pairs);
            large |= (uint64_t)lane_bits((vi32)((vu16)pairs + 128 > 256) != 0) << at;
        }
        for (; large; large &= large - 1, spills++) {
            const int64_t at = first + __builtin_ctzll(large);
            uint32_t word;
            memcpy(&word, words + at, 4);
            memcpy(words + at, &(uint32_t){word & 0x00FF00FF}, 4);
            memcpy(&spills->codes, &(uint32_t){word & 0xFF00FF00}, 4);
            spills->step = (uint32_t)at * PANEL * REAL_BYTES;
        }
    }
    list->end = spills;
    return sum_words(total);
}

void scan_slab(const coded_product *job, const slab *s) {
    const int64_t steps = job->kind == SMALL_U8_WORDS ? INT8_PIECE : RUN;
    for (int64_t step = 0; job->kind != I8_WORDS && step < job->k; step += steps) {
        const int64_t count = ceil_div(min_i64(steps, job->k - step), 4);
        for (int64_t row = 0, at = step / 4; row < s->rows; row++, at += job->word_row) {
            const int32_t sum = job->kind == U8_WORDS ? sum_codes(s->words + at, count)
                                                      : scan_words(s->words + at, count, s->spills + at,
                                                                   s->spill_lists + step / steps * s->most_rows + row);
            s->scales[step / RUN * s->most_rows + row].excess += CODE_OFFSET * (uint32_t)sum;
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
        if (job->kind == SMALL_U8_WORDS) p.spills = s->spill_lists + step / INT8_PIECE * s->most_rows;
        (streams ? stream_panels : multiply_panel)(&p);
    }
}

fc_status multiply_bytes(coded_product job) {
    job.kind = CODE_OFFSET == 0 ? I8_WORDS : has_byte_dot() ? U8_WORDS : SMALL_U8_WORDS;
    job.word_row = padded_stride(ceil_div(job.k, 4));
    return multiply_slabs(job);
}
