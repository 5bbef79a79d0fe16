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

#define LEAST_F16 0x1p-24f

// A subnormal f16 has few digits, so the nearest may be 0, or cut over half a step off the extremes. Then the next is
// taken.
FC_INLINE uint16_t covering_f16(block_format f, float scale) {
    const uint16_t nearest = to_f16(scale);
    const float stored = fabsf(from_f16(nearest)), steps = (float)(1 << code_bits(f)) / (has_mins(f) ? 1 : 2);
    return (uint16_t)(nearest + ((fabsf(scale) - stored) * steps > stored / 2));
}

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

// The codes whose levels are nearest, and in `levels` those, less the zero. The lowest code wins a tie.
FC_INLINE vi32 nearest_in_table(block_format f, vreal steps, vreal *levels) {
    vi32 codes = {0};
    vreal least = splat(INFINITY);
    *levels = splat(0);
    for (int code = 0; code < 16; code++) {
        const vreal level = splat((float)(LEVELS[f.table][code] - f.zero)), distance = absolute(steps - level);
        codes = (vi32)choose(distance < least, (vreal)(code + (vi32){0}), (vreal)codes);
        *levels = choose(distance < least, level, *levels);
        least = lesser_of(distance, least);
    }
    return codes;
}

// The largest magnitude tries places near both ends of the table.
static float slope_for_table(block_format f, const real *x, bounds b) {
    const float extreme = b.high > -b.low ? b.high : b.low;
    double best = 0, best_gain = 0;
    for (int attempt = 0; attempt < 2 * TRIES; attempt++) {
        const float end = attempt % 2 ? 113 : -127, stretch = 1 + (float)(attempt / 2 - 7) * 0.02f;
        const float inverse = inverse_or_zero(extreme / (end * stretch));
        vreal squares = splat(0), products = splat(0), levels;
        for (int at = 0; at < f.group; at += LANES) {
            nearest_in_table(f, load(x + at) * inverse, &levels);
            squares = mul_add(levels, levels, squares);
            products = mul_add(levels, load(x + at), products);
        }
        const double slope = sum_lanes(products) / sum_lanes(squares), gain = slope * sum_lanes(products);
        if (gain > best_gain) best = slope, best_gain = gain;
    }
    return (float)best;
}

// As the MX standard has it: the largest magnitude gets E2M1's top exponent.
static int8_t power_for(bounds b) {
    const float largest = b.high > -b.low ? b.high : -b.low;
    return (int8_t)(largest > 0 ? max_i64(ilogbf(largest) + 125, 0) : 0);
}

static line fitted_line(block_format f, const real *x) {
    bounds b = bounds_of(x, f.group);
    // Zeros are nearest to a group that is far below the least step, which in a table is over ten.
    if (fmaxf(b.high, -b.low) < (f.table ? 8 : 0.5f) * LEAST_F16) return (line){0};
    if (f.table) return (line){slope_for_table(f, x, b)};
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
    static const float LARGEST[] = {[NO_SCALES] = 1,      [NIBBLE_SCALES] = 15, [SIX_BIT_SCALES] = -32,
                                    [SIX_BIT_PAIRS] = 63, [BYTE_SCALES] = -128, [SPLIT_SCALES] = -32};
    const float largest = LARGEST[f.scales], low = largest < 0 ? largest : 0,
                high = largest < 0 ? -largest - 1 : largest;
    line top = lines[0];
    for (int g = 1; g < groups_of(f); g++) {
        if (fabsf(lines[g].slope) > fabsf(top.slope)) top.slope = lines[g].slope;
        if (lines[g].offset > top.offset) top.offset = lines[g].offset;
    }
    b->d = covering_f16(f, top.slope / largest);
    b->dmin = f.scales == NO_SCALES ? to_f16(-top.offset) : covering_f16(f, top.offset / high);
    for (int g = 0; f.scales != NO_SCALES && g < groups_of(f); g++) {
        vreal steps = splat(lines[g].offset * inverse_or_zero(from_f16(b->dmin)));
        steps[0] = lines[g].slope * inverse_or_zero(from_f16(b->d));
        // With no smaller `d` to be had, the groups' scales have few digits too.
        if (fabsf(from_f16(b->d)) == LEAST_F16) steps[0] = copysignf(ceilf(fabsf(steps[0])), steps[0]);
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
    for (int g = 0; has_d(f) && g < groups_of(f); g++) lines[g] = fitted_line(f, x + g * f.group);
    b->d = b->dmin = 0;
    if (has_d(f))
        store_scales(f, lines, b);
    else
        b->scales[0] = power_for(bounds_of(x, f.size));
    for (int g = 0; g < groups_of(f); g++) {
        float offset = offset_of(f, b, g), inverse = inverse_or_zero(slope_of(f, b, g));
        for (int at = g * f.group; at < (g + 1) * f.group; at += LANES) {
            if (f.table) {
                store_u32_as_u8(b->codes + at, (vu32)nearest_in_table(f, load(x + at) * inverse, &(vreal){0}));
                continue;
            }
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
