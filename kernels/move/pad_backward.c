// The gradient of a pad. Each tile of an input row gathers, in f64, the output elements that were copied from it.
#include "kernels/convert.h"
#include "kernels/move/padding.h"

enum { TILE = 1024 };

typedef struct {
    const fc_frame *frame;
    padded_shape outer;
    padded_axis row;
    int64_t tiles;
} plan;

typedef struct {
    int64_t begin, end;
} range;

typedef struct {
    int64_t index[FC_MAX_RANK + 1];
    range columns;
    double sums[TILE];
    real values[TILE];
} tile;

// The output indices that read input `index`: its own place, then those in each border.
FC_INLINE void readers(fc_pad_mode mode, padded_axis axis, int64_t index, range found[3]) {
    int64_t last = axis.size - 1, own = axis.before + index;
    found[0] = (range){own, own + 1};
    found[1] = found[2] = (range){0, 0};
    if (mode == FC_PAD_REPLICATE) {
        if (index == 0) found[1] = (range){0, axis.before};
        if (index == last) found[2] = (range){own + 1, padded_size(axis)};
    } else if (mode == FC_PAD_REFLECT) {
        if (index >= 1 && index <= axis.before) found[1] = (range){own - 2 * index, own - 2 * index + 1};
        if (index < last && last - index <= axis.after)
            found[2] = (range){own + 2 * (last - index), own + 2 * (last - index) + 1};
    }
}

static void add_row(const plan *job, tile *t, int64_t row) {
    const fc_pad_params *p = job->frame->params;
    const void *from = element_at(p->dtype, operand(job->frame, 0), row * padded_size(job->row));
    const int64_t first = t->columns.begin, count = t->columns.end - first;
    const real *values = widened(p->dtype, element_at(p->dtype, from, job->row.before + first), count, t->values);
    for (int64_t at = 0; at < count; at++) t->sums[at] += values[at];

    // Only columns near an edge have readers in a border.
    const range edges[] = {{first, min_i64(job->row.before + 1, t->columns.end)},
                           {max_i64(job->row.size - 1 - job->row.after, first), t->columns.end}};
    for (int side = 0; p->mode != FC_PAD_CONSTANT && side < 2; side++) {
        for (int64_t column = edges[side].begin; column < edges[side].end; column++) {
            range found[3];
            readers(p->mode, job->row, column, found);
            for (int64_t at = found[side + 1].begin; at < found[side + 1].end; at++)
                t->sums[column - first] += WITH_DTYPE(p->dtype, load_one, from, at);
        }
    }
}

static void add_rows(const plan *job, tile *t, int axis, int64_t row) {
    if (axis == job->outer.rank) {
        add_row(job, t, row);
        return;
    }
    range found[3];
    readers(((const fc_pad_params *)job->frame->params)->mode, job->outer.axes[axis], t->index[axis], found);
    for (int part = 0; part < 3; part++)
        for (int64_t at = found[part].begin; at < found[part].end; at++)
            add_rows(job, t, axis + 1, row * padded_size(job->outer.axes[axis]) + at);
}

static void gather_tiles(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_pad_params *p = job->frame->params;
    const padded_axis *axes = job->outer.axes;
    tile *t = scratch;
    int64_t row = begin / job->tiles, first = begin % job->tiles * TILE;
    for (int64_t axis = job->outer.rank - 1, rest = row; axis >= 0; rest /= axes[axis--].size)
        t->index[axis] = rest % axes[axis].size;
    for (int64_t item = begin; item < end; item++) {
        int64_t count = min_i64(TILE, job->row.size - first);
        t->columns = (range){first, first + count};
        memset(t->sums, 0, (size_t)count * sizeof *t->sums);
        add_rows(job, t, 0, 0);
        for (int64_t at = 0; at < count; at++) t->values[at] = (real)t->sums[at];
        narrow(p->dtype, element_at(p->dtype, operand(job->frame, 1), row * job->row.size + first), t->values, count);
        if ((first += count) < job->row.size) continue;
        first = 0;
        row++;
        for (int axis = job->outer.rank - 1; axis >= 0 && ++t->index[axis] == axes[axis].size; axis--)
            t->index[axis] = 0;
    }
}

fc_status FC_NAME(pad_backward)(const fc_frame *frame) {
    const fc_pad_params *p = frame->params;
    plan job = {frame};
    merge_padded_axes(&job.outer, p);
    job.row = job.outer.axes[--job.outer.rank];
    job.tiles = ceil_div(job.row.size, TILE);
    int64_t rows = frame->buffers[1].bytes / dtype_size(p->dtype) / job.row.size;
    return fc_parallel(gather_tiles, &job, rows * job.tiles, 80 + (double)min_i64(job.row.size, TILE), sizeof(tile));
}
