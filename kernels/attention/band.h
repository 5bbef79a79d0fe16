// A band is some rows laid across the vector lanes. Its scores are held transposed, [key][row], so maxima and sums
// are lane-wise, and keys are read as they lie, as the micro-kernel's left operand.
#pragma once
#include "kernels/attention/attention.h"

enum { WIDEST_BAND = 64, MASK_ITEMS = 2 * KEY_TILE * WIDEST_BAND };

typedef struct {
    const kv_head *h;
    int64_t rows, columns; // `columns` is `rows` rounded up to whole vectors; the spare lanes repeat the last row
    range keys, common;    // that any row may see, and that all may
    real *q;               // in panels of [head_dim][PANEL]
    real *words;           // if given, q's panel in words of bf16 or int16
    fc_rounding rounding;  // of those
    real late_scale;       // the part of the scale that the scores take, and q does not
    query queries[WIDEST_BAND];
    real slopes[WIDEST_BAND], maxima[WIDEST_BAND], sums[WIDEST_BAND];
} band;

// Where a tile's scores go, as rows `stride` apart.
typedef struct {
    real *scores, *derivatives; // of the cap, if wanted
    int64_t stride;
    real *mask;            // MASK_ITEMS to work in
    const real *key_words; // if given, they take the place of the keys
    fetch_queue *queue;
    int64_t key_row; // if the keys are not dense
} score_tile;

#define open_band FC_NAME(open_band)
#define pair_queries FC_NAME(pair_queries)
#define to_panels FC_NAME(to_panels)
#define from_panels FC_NAME(from_panels)
#define multiply_band FC_NAME(multiply_band)
#define score_band FC_NAME(score_band)
#define weigh_band FC_NAME(weigh_band)
#define weigh_band_in_words FC_NAME(weigh_band_in_words)
#define code_queries FC_NAME(code_queries)
#define code_keys FC_NAME(code_keys)
#define code_values FC_NAME(code_values)
#define code_band_weights FC_NAME(code_band_weights)

// Fills all but the two addresses, and leaves the queries in `dense`, as [columns][head_dim], too.
void open_band(band *b, const kv_head *h, range rows, bool scales_after, real *dense);

// Fills `words` for a band of one panel, or drops them if its queries are not free of specials. `dense` is as open_band
// left it, and `rows` is room for as many keys.
void pair_queries(band *b, bool rounds, real *dense, real *rows);

// Between [columns][head_dim] and panels of [head_dim][PANEL]. Results, on the way back, are as wide as values.
void to_panels(const band *b, real *panels, const real *dense);
void from_panels(const band *b, real *dense, const real *panels, int64_t rows);

// to[key][row] = dot(keys[key], panels[row])
void multiply_band(const band *b, const real *panels, const real *keys, int64_t count, real *to, int64_t stride);

// Nothing is computed for a tile that the mask hides altogether.
hiding score_band(const band *b, const real *keys, range tile, score_tile out);

// Folds the scores into the maxima and sums, and gives their weights. `decay` is what earlier sums must shrink by.
void weigh_band(band *b, const real *scores, real *weights, int64_t stride, int64_t count, real *decay);

// The same for rows of one panel, where rounding pays. Each two keys' weights make a row of bf16 words.
void weigh_band_in_words(band *b, const real *scores, real *words, int64_t count, real *decay);

// These are pair_queries, pair_keys and pair_values for int16. The last also gives each key's largest value, and says
// whether all are finite. `room` is for values that it must widen first.
void code_queries(band *b, const real *dense, real *rows);
void code_keys(const kv_head *h, range keys, real *words);
bool code_values(const kv_head *h, range tile, real *words, real *magnitudes, real *room);

// Turns a panel of weights into one block of int16. If some of the `magnitudes` are not finite, it needs the `scores`,
// which say what is hidden.
void code_band_weights(real *weights, const real *magnitudes, int64_t count, const real *scores);
