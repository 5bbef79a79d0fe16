// The three pads. Each output row is a copy of one input row between two short borders, or is all fill.
#include "kernels/move/padding.h"
#include "kernels/move/strided_copy.h"

enum { INPUT, FILL, OUT };
enum { SEGMENT_BYTES = 1 << 16, LARGEST_CELL = 64 };

typedef struct {
    const fc_frame *frame;
    padded_shape outer;
    padded_axis column, row; // the two innermost axes, which make a plane
    int64_t cell_bytes;      // an element, with any short unpadded axes inside it
    int64_t segment_cells, rows;
} plan;

// The input index that an output index reads, or -1 for the fill.
FC_INLINE int64_t source_index(fc_pad_mode mode, padded_axis axis, int64_t index) {
    index -= axis.before;
    if (index >= 0 && index < axis.size) return index;
    if (mode == FC_PAD_REFLECT) return index < 0 ? -index : 2 * (axis.size - 1) - index;
    return mode == FC_PAD_REPLICATE ? clamp_i64(index, 0, axis.size - 1) : -1;
}

FC_INLINE void fill_items(int64_t size, char *restrict to, const char *restrict item, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += size) copy_item(to + at, item, size);
}

FC_INLINE void write_border(int64_t cell, fc_pad_mode mode, const plan *job, padded_axis row, char *to,
                            const char *from, int64_t begin, int64_t end, bool left) {
    if (mode == FC_PAD_CONSTANT) {
        const fc_pad_params *p = job->frame->params;
        WITH_ITEM_SIZE(p->item_bytes, fill_items, to + begin * cell, operand(job->frame, FILL), (end - begin) * cell);
        return;
    }
    const int64_t edge = left ? 0 : row.size - 1;
    for (int64_t at = begin; at < end; at++) {
        copy_item(to + at * cell, from + (mode == FC_PAD_REFLECT ? 2 * edge + row.before - at : edge) * cell, cell);
        __asm__(""); // borders are short, so the set-up of a vectorised loop would cost more than it saves
    }
}

// The input plane that an output plane reads, or -1 for the fill.
static int64_t source_plane(const plan *job, fc_pad_mode mode, int64_t plane) {
    int64_t source = 0;
    for (int64_t axis = job->outer.rank - 1, stride = 1; axis >= 0; stride *= job->outer.axes[axis--].size) {
        int64_t size = padded_size(job->outer.axes[axis]),
                along = source_index(mode, job->outer.axes[axis], plane % size);
        if (along < 0) return -1;
        source += along * stride;
        plane /= size;
    }
    return source;
}

// Writes the same segment of rows [begin, end).
FC_INLINE void pad_rows(int64_t cell, fc_pad_mode mode, const plan *job, int64_t segment, int64_t begin, int64_t end) {
    const padded_axis row = job->row, column = job->column;
    const int64_t first = segment * job->segment_cells, last = min_i64(first + job->segment_cells, padded_size(row));
    const int64_t inside = clamp_i64(row.before, first, last), beyond = clamp_i64(row.before + row.size, inside, last);
    const int64_t height = padded_size(column);
    const char *input = operand(job->frame, INPUT);
    char *to = (char *)operand(job->frame, OUT) + begin * padded_size(row) * cell;
    for (int64_t plane = begin / height; plane * height < end; plane++) {
        const int64_t source = source_plane(job, mode, plane), stop = min_i64(end - plane * height, height);
        for (int64_t index = max_i64(begin - plane * height, 0); index < stop; index++, to += padded_size(row) * cell) {
            int64_t along = source_index(mode, column, index);
            if (mode == FC_PAD_CONSTANT && (source < 0 || along < 0)) {
                write_border(cell, mode, job, row, to, NULL, first, last, true);
                continue;
            }
            const char *from = input + (source * column.size + along) * row.size * cell;
            write_border(cell, mode, job, row, to, from, first, inside, true);
            copy_run(to + inside * cell, from + (inside - row.before) * cell, (beyond - inside) * cell);
            write_border(cell, mode, job, row, to, from, beyond, last, false);
        }
    }
}

// Items go down the rows of one segment, and then on to the next segment.
FC_INLINE void pad_segments_as(int64_t cell, const plan *job, int64_t begin, int64_t end) {
    const fc_pad_mode mode = ((const fc_pad_params *)job->frame->params)->mode;
    for (int64_t segment = begin / job->rows; segment * job->rows < end; segment++) {
        int64_t first = max_i64(begin - segment * job->rows, 0), last = min_i64(end - segment * job->rows, job->rows);
        if (mode == FC_PAD_CONSTANT)
            pad_rows(cell, FC_PAD_CONSTANT, job, segment, first, last);
        else if (mode == FC_PAD_REFLECT)
            pad_rows(cell, FC_PAD_REFLECT, job, segment, first, last);
        else
            pad_rows(cell, FC_PAD_REPLICATE, job, segment, first, last);
    }
}

static void pad_segments(const void *job, int64_t begin, int64_t end, void *scratch) {
    WITH_ITEM_SIZE(((const plan *)job)->cell_bytes, pad_segments_as, job, begin, end);
}

fc_status FC_NAME(pad)(const fc_frame *frame) {
    const fc_pad_params *p = frame->params;
    plan job = {frame, .cell_bytes = p->item_bytes};
    merge_padded_axes(&job.outer, p);
    job.row = job.outer.axes[--job.outer.rank];
    if (job.outer.rank > 0 && !is_padded(job.row) && job.row.size * p->item_bytes <= LARGEST_CELL) {
        job.cell_bytes *= job.row.size;
        job.row = job.outer.axes[--job.outer.rank];
    }
    job.segment_cells = clamp_i64(SEGMENT_BYTES / job.cell_bytes, 1, padded_size(job.row));
    job.column = job.outer.rank ? job.outer.axes[--job.outer.rank] : (padded_axis){1, 0, 0};
    job.rows = frame->buffers[OUT].bytes / job.cell_bytes / padded_size(job.row);
    int64_t segments = ceil_div(padded_size(job.row), job.segment_cells);
    return fc_parallel(pad_segments, &job, job.rows * segments,
                       10 + traffic_cycles(2 * job.segment_cells * job.cell_bytes), 0);
}
