// Chooses the scales and codes of GGML blocks.
//
// A 32-element format takes its scale from the extremes, as it is defined to. In a K format each group tries a
// range of step sizes, refits each by least squares, and keeps the best. The groups' scales are then quantised in
// turn, and the codes are chosen again for the scales that were really stored.
#include <stdatomic.h>

#include "kernels/convert.h"
#include "kernels/quantized/blocks.h"
#include "native/error.h"

enum { TRIES = 16 };

typedef struct {
    const fc_frame *frame;
    atomic_bool *failed;
} plan;

// x is about slope * (code - zero) - offset.
typedef struct {
    float slope, offset;
} line;

typedef struct {
    float low, high;
} bounds;

FC_INLINE float inverse_or_zero(float x) { return fabsf(x) < 0x1p-126f ? 0 : 1 / x; }
FC_INLINE float top_code(block_format f) { return (float)((1 << code_bits(f)) - 1 - f.zero); }

// Codes less the zero, for elements that are `steps` from it.
FC_INLINE vreal nearest_codes(block_format f, vreal steps) {
    return round_even(lesser_of(greater_of(steps, splat((float)-f.zero)), splat(top_code(f))));
}

static bounds bounds_of(const real *x, int count) {
    vreal low = load(x), high = low;
    for (int at = LANES; at < count; at += LANES) {
        low = lesser_of(load(x + at), low);
        high = greater_of(load(x + at), high);
    }
    return (bounds){fold_lanes(lesser_of, low), max_lanes(high)};
}

// The line that puts a group's extremes on the ends of the codes, or `stretch` codes beyond them.
static line spanning_line(block_format f, bounds b, float stretch) {
    if (has_mins(f)) return (line){(b.high - b.low) / (top_code(f) + stretch), -b.low};
    if (f.low.bits == 8) return (line){(b.high > -b.low ? b.high : -b.low) / top_code(f), 0};
    // There is one more code below zero than above, so the largest magnitude takes that side.
    return (line){(b.high > -b.low ? b.high : b.low) / -((float)f.zero + stretch), 0};
}

static line fitted_line(block_format f, const real *x) {
    bounds b = bounds_of(x, f.group);
    if (f.scales == NO_SCALES) return spanning_line(f, b, 0);
    if (b.low > 0) b.low = 0; // a stored min cannot be negative
    line best = spanning_line(f, b, 0);
    double best_gain = 0, n = f.group, sx = 0;
    for (int at = 0; at < f.group; at += LANES) sx += sum_lanes(load(x + at));
    for (int attempt = 0; attempt < TRIES; attempt++) {
        line tried = spanning_line(f, b, (float)(attempt - 6) * (code_bits(f) == 6 ? 0.25f : 0.15f));
        float inverse = inverse_or_zero(tried.slope);
        vreal codes = splat(0), squares = splat(0), products = splat(0);
        for (int at = 0; at < f.group; at += LANES) {
            vreal code = nearest_codes(f, (load(x + at) + tried.offset) * inverse);
            codes += code;
            squares = mul_add(code, code, squares);
            products = mul_add(code, load(x + at), products);
        }
        double sq = sum_lanes(codes), sqq = sum_lanes(squares), sqx = sum_lanes(products), spread = n * sqq - sq * sq;
        double offset = has_mins(f) && spread > 0 ? (sq * sqx - sqq * sx) / spread : 0;
        if (offset < 0) offset = 0;
        // The squared error is the sum of x^2, less this gain.
        double slope = (sqx + offset * sq) / sqq, gain = slope * sqx - offset * sx;
        if (sqq > 0 && gain > best_gain) {
            best = (line){(float)slope, (float)offset};
            best_gain = gain;
        }
    }
    return best;
}

static void store_scales(block_format f, const line *lines, plain_block *b) {
    static const float LARGEST[] = {
        [NO_SCALES] = 1, [NIBBLE_SCALES] = 15, [SIX_BIT_SCALES] = -32, [SIX_BIT_PAIRS] = 63, [BYTE_SCALES] = -128};
    const float largest = LARGEST[f.scales], low = largest < 0 ? largest : 0,
                high = largest < 0 ? -largest - 1 : largest;
    line top = lines[0];
    for (int g = 1; g < groups_of(f); g++) {
        if (fabsf(lines[g].slope) > fabsf(top.slope)) top.slope = lines[g].slope;
        if (lines[g].offset > top.offset) top.offset = lines[g].offset;
    }
    b->d = to_f16(top.slope / largest);
    b->dmin = to_f16(f.scales == NO_SCALES ? -top.offset : top.offset / high);
    for (int g = 0; f.scales != NO_SCALES && g < groups_of(f); g++) {
        vreal steps = splat(lines[g].offset * inverse_or_zero(from_f16(b->dmin)));
        steps[0] = lines[g].slope * inverse_or_zero(from_f16(b->d));
        vi32 stored = nearest_integers(lesser_of(greater_of(steps, splat(low)), splat(high)));
        b->scales[g] = (int8_t)stored[0];
        b->mins[g] = (uint8_t)stored[1];
    }
}

// Returns false if the block cannot be stored.
static bool encode_block(block_format f, const real *x, plain_block *b) {
    line lines[MOST_GROUPS] = {{0}};
    vint bad = {0};
    for (int at = 0; at < f.size; at += LANES) bad |= ~(absolute(load(x + at)) < 0x1p40f);
    if (any_set(bad)) return false;
    for (int g = 0; g < groups_of(f); g++) lines[g] = fitted_line(f, x + g * f.group);
    store_scales(f, lines, b);
    for (int g = 0; g < groups_of(f); g++) {
        float offset = offset_of(f, b, g), inverse = inverse_or_zero(slope_of(f, b, g));
        for (int at = g * f.group; at < (g + 1) * f.group; at += LANES) {
            vreal codes = nearest_codes(f, (load(x + at) + offset) * inverse);
            if (f.low.bits == 8) codes = greater_of(codes, splat(-127)); // ggml's kernels cannot negate -128
            store_u32_as_u8(b->codes + at, (vu32)(nearest_integers(codes) + f.zero));
        }
    }
    return isfinite(from_f16(b->d)) && isfinite(from_f16(b->dmin));
}

static void encode_blocks(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_quantize_params *p = job->frame->params;
    const block_format f = BLOCK_FORMATS[p->format];
    for (int64_t index = begin; index < end; index++) {
        real tile[LARGEST_BLOCK];
        plain_block b;
        const real *x = widened(p->dtype, element_at(p->dtype, operand(job->frame, 0), index * f.size), f.size, tile);
        if (encode_block(f, x, &b))
            write_block(p->format, (uint8_t *)operand(job->frame, 1) + index * f.bytes, &b);
        else
            *job->failed = true;
    }
}

fc_status FC_NAME(quantize)(const fc_frame *frame) {
    const fc_quantize_params *p = frame->params;
    const int size = BLOCK_FORMATS[p->format].size;
    atomic_bool failed = false;
    fc_status status =
        fc_parallel(encode_blocks, &(plan){frame, &failed}, p->n * p->k / size, size * (size > 32 ? 30 : 4), 0);
    return failed ? fc_fail(frame->error, FC_BAD_VALUE, 0,
                            "holds NaN or a value too large for an f16 scale, expected finite weights")
                  : status;
}
