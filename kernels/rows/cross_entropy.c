// Softmax cross-entropy and its gradient. The loss sums its exponentials in f64, so that a confident row keeps
// its small loss. Rows' losses are added in blocks that depend on the number of rows alone.
#include "kernels/rows/exponentials.h"
#include "native/indices.h"

enum { LOGITS, TARGETS, OUT };
enum { MOST_BLOCKS = 1024 };

typedef struct {
    const fc_frame *frame;
    int64_t block_rows;
    double *block_losses;
    double factor;
} plan;

FC_INLINE int64_t target_of(const fc_frame *frame, int64_t index) {
    const fc_cross_entropy_params *p = frame->params;
    return index_at(p->index_dtype, operand(frame, TARGETS), index);
}

// What the sum of the losses is multiplied by. A mean over no rows is 0.
static double reduction_factor(const fc_frame *frame) {
    const fc_cross_entropy_params *p = frame->params;
    int64_t counted = 0;
    for (int64_t index = 0; p->reduction == FC_LOSS_MEAN && index < p->rows; index++)
        counted += target_of(frame, index) != p->ignore_index;
    return 1 / (double)max_i64(counted, 1);
}

FC_INLINE double row_loss(fc_dtype dtype, const fc_frame *frame, int64_t index, int64_t target) {
    const fc_cross_entropy_params *p = frame->params;
    row r = {
        .x = row_of(frame, LOGITS, dtype, index * p->width), .width = p->width, .ahead = p->width * dtype_size(dtype)};
    r.shift = splat(row_max(input, &r, dtype));
    vf64 sums[2] = {{0}};
    int64_t at = 0;
    for (; at + LANES <= r.width; at += LANES) add_as_f64(sums, boosted(&r, dtype, at, LANES));
    if (at < r.width) add_as_f64(sums, pad_tail(boosted(&r, dtype, at, r.width % LANES), r.width % LANES, 0));
    double sum = 0;
    for (int lane = 0; lane < VECTOR_BYTES / 8; lane++) sum += sums[0][lane] + sums[1][lane];
    return log(sum * UNBOOST) - ((double)load_one(dtype, r.x, target) - r.shift[0]);
}

static void write_loss(const fc_frame *frame, int64_t index, double loss) {
    memcpy(element_at(FC_F32, operand(frame, OUT), index), &(float){(float)loss}, sizeof(float));
}

static void loss_blocks(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_cross_entropy_params *p = job->frame->params;
    for (int64_t block = begin; block < end; block++) {
        double total = 0;
        for (int64_t index = block * job->block_rows; index < min_i64((block + 1) * job->block_rows, p->rows);
             index++) {
            int64_t target = target_of(job->frame, index);
            double loss = target == p->ignore_index || p->width == 0
                              ? 0
                              : WITH_DTYPE(p->dtype, row_loss, job->frame, index, target);
            if (p->reduction == FC_LOSS_NONE) write_loss(job->frame, index, loss);
            total += loss;
        }
        job->block_losses[block] = total;
    }
}

fc_status FC_NAME(cross_entropy)(const fc_frame *frame) {
    const fc_cross_entropy_params *p = frame->params;
    double block_losses[MOST_BLOCKS], total = 0;
    plan job = {frame, max_i64(ceil_div(p->rows, MOST_BLOCKS), 1), block_losses};
    int64_t blocks = ceil_div(p->rows, job.block_rows);
    fc_status status = fc_parallel(loss_blocks, &job, blocks, (double)job.block_rows * row_cycles(p->width), 0);
    for (int64_t block = 0; block < blocks; block++) total += block_losses[block];
    if (p->reduction != FC_LOSS_NONE) write_loss(frame, 0, total * reduction_factor(frame));
    return status;
}

FC_INLINE void gradient_rows_as(fc_dtype dtype, const plan *job, int64_t begin, int64_t end, real *kept) {
    const fc_cross_entropy_params *p = job->frame->params;
    row r = {.kept = kept, .width = p->width, .ahead = p->width * dtype_size(dtype)};
    for (int64_t index = begin; index < end; index++) {
        int64_t target = target_of(job->frame, index);
        r.x = row_of(job->frame, LOGITS, dtype, index * r.width);
        r.out = row_of(job->frame, OUT, dtype, index * r.width);
        if (target == p->ignore_index) {
            memset(r.out, 0, (size_t)r.ahead);
            continue;
        }
        r.shift = splat(row_max(input, &r, dtype));
        vreal at_target = boosted(&r, dtype, target, 1);
        store_softmax(&r, dtype, job->factor);
        store_some(dtype, r.out, target, 1, at_target * r.scale - (real)job->factor);
    }
}

static void gradient_rows(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_cross_entropy_params *p = ((const plan *)job)->frame->params;
    WITH_DTYPE(p->dtype, gradient_rows_as, job, begin, end, scratch);
}

fc_status FC_NAME(cross_entropy_backward)(const fc_frame *frame) {
    const fc_cross_entropy_params *p = frame->params;
    plan job = {frame, .factor = reduction_factor(frame)};
    return fc_parallel(gradient_rows, &job, p->rows, row_cycles(p->width), kept_bytes(p->width));
}
