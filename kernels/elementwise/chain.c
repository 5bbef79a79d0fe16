// Runs several formulas over one tile after another, so that what lies between them stays in L1. Each link is the
// loop that its formula has by itself, and its tile has the type of that op's result, so the bits are the same.
#include "kernels/elementwise/map.h"

enum { TILE_BYTES = 2048 };

typedef struct {
    const fc_chain_params *params;
    formula_loop loops[FC_CHAIN_LINKS];
    int64_t tile_items;
} chain;

static void run_links(const span *whole) {
    const chain *c = whole->params;
    const fc_chain_params *p = c->params;
    char *tiles = whole->scratch;
    span piece = {0};
    for (int64_t at = 0; at < whole->count; at += c->tile_items) {
        piece.count = min_i64(c->tile_items, whole->count - at);
        for (int64_t index = 0; index < p->length; index++) {
            const fc_chain_link *link = &p->links[index];
            const bool last = index == p->length - 1;
            _Alignas(CACHE_LINE) vreal constant[SPAN_UNROLL_BYTES / VECTOR_BYTES];
            for (int side = 0; side < c->loops[index].inputs; side++) {
                int64_t source = link->sources[side];
                if (source == FC_LINK_CONSTANT) {
                    for (size_t part = 0; part < sizeof constant / VECTOR_BYTES; part++)
                        constant[part] = splat((real)link->constant);
                    piece.in[side] = constant, piece.advance[side] = 0;
                } else if (source >= FC_CHAIN_INPUTS) {
                    piece.in[side] = tiles + (source - FC_CHAIN_INPUTS) * TILE_BYTES, piece.advance[side] = -1;
                } else {
                    piece.advance[side] = whole->advance[source];
                    piece.in[side] = element_at(p->input_dtypes[source], whole->in[source], at & piece.advance[side]);
                }
            }
            piece.out =
                last ? (char *)whole->out + at * c->loops[index].out_item_bytes : tiles + link->tile * TILE_BYTES;
            piece.params = &link->call;
            piece.streaming = last && whole->streaming;
            c->loops[index].apply(&piece);
        }
    }
}

fc_status FC_NAME(chain)(const fc_frame *frame) {
    const fc_chain_params *p = frame->params;
    chain c = {.params = p, .tile_items = TILE_BYTES / REAL_BYTES};
    elementwise call = {run_links, &c, p->rank, p->shape, p->broadcast, .scratch_bytes = FC_CHAIN_TILES * TILE_BYTES};
    call.cycles_per_item = traffic_cycles(frame->count * REAL_BYTES) / 2;
    for (int64_t index = 0; index < p->length; index++) {
        c.loops[index] = loop_of(&p->links[index].call);
        call.cycles_per_item += (double)c.loops[index].cycles / LANES;
    }
    for (int input = 0; input < frame->count - 1; input++) call.item_bytes[input] = dtype_size(p->input_dtypes[input]);
    call.out_item_bytes = c.loops[p->length - 1].out_item_bytes;
    return for_each_span(frame, &call);
}
