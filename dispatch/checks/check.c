#include "dispatch/checks/check.h"

#include "native/indices.h"
#include "native/views.h"

// Far beyond any address space, and small enough that sums of a few sizes cannot overflow.
#define LARGEST_SIZE (INT64_C(1) << 60)

bool expect_buffers(checker *c, int64_t count) {
    REQUIRE(c, c->frame.count == count, "got %" PRId64 " buffers, expected %" PRId64, c->frame.count, count);
    return ok(c);
}

bool expect_range(checker *c, const char *name, int64_t value, int64_t low, int64_t high) {
    REQUIRE(c, value >= low, "%s is %" PRId64 ", expected at least %" PRId64, name, value, low);
    REQUIRE(c, value <= high, "%s is %" PRId64 ", expected at most %" PRId64, name, value, high);
    return ok(c);
}

bool expect_rank(checker *c, int64_t rank) { return expect_range(c, "the rank", rank, 0, FC_MAX_RANK); }
bool expect_item_bytes(checker *c, int64_t item_bytes) {
    return expect_range(c, "dtype_size", item_bytes, 1, LARGEST_SIZE);
}

bool expect_float(checker *c, int64_t dtype) {
    c->wide = dtype == FC_F64;
    return REQUIRE_AS(c, FC_BAD_DTYPE, -1, dtype >= FC_F32 && dtype <= FC_F8E4M3,
                      "got dtype code %" PRId64 ", expected a float's", dtype);
}

bool expect_companion(checker *c, const char *name, int64_t companion, int64_t dtype) {
    bool narrower = dtype == FC_F32 && companion >= FC_BF16 && companion <= FC_F8E4M3;
    return REQUIRE_AS(c, FC_BAD_DTYPE, -1, companion == dtype || narrower,
                      "%s has dtype code %" PRId64 ", expected %" PRId64, name, companion, dtype);
}

bool expect_integer(checker *c, int64_t dtype) {
    return REQUIRE_AS(c, FC_BAD_DTYPE, -1, is_integer(dtype), "got dtype code %" PRId64 ", expected an integer's",
                      dtype);
}

int64_t checked_product(checker *c, const int64_t *sizes, int64_t count) {
    int64_t product = 1;
    bool overflows = false, empty = false;
    for (int64_t at = 0; ok(c) && at < count; at++) {
        REQUIRE(c, sizes[at] >= 0, "a size is %" PRId64 ", expected at least 0", sizes[at]);
        overflows |= __builtin_mul_overflow(product, sizes[at], &product);
        empty |= sizes[at] == 0;
    }
    REQUIRE(c, empty || (!overflows && product <= LARGEST_SIZE),
            "the sizes multiply to more than 2^60, which is too large to index");
    return ok(c) && !empty ? product : 0;
}

int64_t broadcast_count(checker *c, const int64_t *shape, int64_t rank, int64_t mask) {
    int64_t sizes[FC_MAX_RANK];
    for (int64_t axis = 0; ok(c) && axis < rank; axis++) sizes[axis] = mask >> axis & 1 ? 1 : shape[axis];
    return checked_product(c, sizes, rank);
}

reach checked_reach(checker *c, const int64_t *shape, const int64_t *strides, int64_t rank) {
    if (checked_product(c, shape, rank) == 0) return (reach){0, -1};
    reach extent = {0, 0};
    for (int64_t axis = 0; ok(c) && axis < rank; axis++) {
        int64_t travel, *end = strides[axis] < 0 ? &extent.low : &extent.high;
        bool overflows = __builtin_mul_overflow(shape[axis] - 1, strides[axis], &travel) ||
                         __builtin_add_overflow(*end, travel, end);
        REQUIRE(c, !overflows && *end >= -LARGEST_SIZE && *end <= LARGEST_SIZE,
                "the strides reach beyond 2^60, which is too far to index");
    }
    return ok(c) ? extent : (reach){0, -1};
}

void expect_input(checker *c, int64_t slot, int64_t bytes) {
    (void)REQUIRE_AS(c, FC_BAD_VALUE, slot, c->frame.buffers[slot].bytes == bytes,
                     "holds %" PRId64 " bytes, expected %" PRId64, c->frame.buffers[slot].bytes, bytes);
    (void)REQUIRE_AS(c, FC_BAD_VALUE, slot, c->frame.buffers[slot].data || bytes == 0, "is missing");
}

void expect_optional(checker *c, int64_t slot, int64_t bytes) {
    if (ok(c) && c->frame.buffers[slot].data) expect_input(c, slot, bytes);
}

static void expect_view_to(checker *c, int64_t slot, bool fit) {
    (void)REQUIRE_AS(c, FC_BAD_VALUE, slot, fit, "is a view of another shape than the parameters give");
}

void expect_view(checker *c, int64_t slot, const int64_t *shape, int64_t rank, int64_t broadcast, int64_t item_bytes) {
    const fc_view *view = ok(c) ? c->frame.buffers[slot].view : NULL;
    if (!view) return;
    bool fits = view->rank <= rank && view->item_bytes == item_bytes;
    for (int64_t axis = 0, own = view->rank - rank; fits && axis < rank; axis++, own++)
        fits = (own < 0 ? 1 : view->shape[own]) == (broadcast >> axis & 1 ? 1 : shape[axis]);
    expect_view_to(c, slot, fits);
}

void expect_rows(checker *c, uint32_t slots, int64_t width, int64_t dtype) {
    for (int64_t slot = 0; ok(c) && slot < c->frame.count; slot++) {
        const fc_view *view = c->frame.buffers[slot].view;
        if (view && slots >> slot & 1)
            expect_view_to(c, slot, view->shape[view->rank - 1] == width && view->item_bytes == dtype_size(dtype));
    }
}

void expect_slices(checker *c, int64_t slot, int64_t length, int64_t slice_bytes) {
    if (ok(c) && c->frame.buffers[slot].view)
        expect_view_to(c, slot, sliced_axis(c->frame.buffers[slot].view, length, slice_bytes) >= 0);
}

static bool are_the_same_elements(const fc_buffer *a, const fc_buffer *b) {
    const fc_view *x = a->view, *y = b->view;
    bool same = a->data == b->data && a->bytes == b->bytes && !x == !y && (!x || x->rank == y->rank);
    for (int64_t axis = 0; same && x && axis < x->rank; axis++)
        same = x->shape[axis] == y->shape[axis] && (x->shape[axis] == 1 || x->strides[axis] == y->strides[axis]);
    return same;
}

void expect_output(checker *c, int64_t slot, int64_t bytes, uint32_t in_place) {
    expect_input(c, slot, bytes);
    c->writes |= bytes > 0;
    for (int64_t other = 0; ok(c) && bytes > 0 && other < c->frame.count; other++) {
        const fc_buffer *ours = &c->frame.buffers[slot], *theirs = &c->frame.buffers[other];
        const fc_buffer a = span_of_buffer(ours), b = span_of_buffer(theirs);
        bool apart = b.bytes == 0 || (uintptr_t)a.data + (uintptr_t)a.bytes <= (uintptr_t)b.data ||
                     (uintptr_t)b.data + (uintptr_t)b.bytes <= (uintptr_t)a.data;
        (void)REQUIRE_AS(c, FC_OVERLAP, slot,
                         other == slot || apart ||
                             (other < 32 && in_place >> other & 1 && are_the_same_elements(ours, theirs)),
                         "overlaps operand %" PRId64 ", expected separate memory", other);
    }
}

void expect_same_size(checker *c, int inputs, int64_t bytes, bool in_place) {
    expect_buffers(c, inputs + 1);
    for (int slot = 0; slot < inputs; slot++) expect_input(c, slot, bytes);
    expect_output(c, inputs, bytes, in_place ? ~0u : 0);
}

void expect_indices(checker *c, int64_t slot, int64_t dtype, int64_t count, int64_t limit) {
    if (!expect_integer(c, dtype)) return;
    expect_input(c, slot, PRODUCT(c, count, dtype_size(dtype)));
    if (ok(c)) c->status = fc_check_indices(&c->frame, slot, dtype, limit, NULL);
}
