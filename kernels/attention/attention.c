#include "kernels/attention/attention.h"

fc_status FC_NAME(attention)(const fc_frame *frame) {
    const fc_attention_params *p = frame->params;
    int64_t group = p->heads / p->kv_heads;
    attention call = {frame, p, group, group * p->queries};
    return call.rows <= FEW_QUERY_ROWS ? attend_few_rows(&call) : attend_in_tiles(&call);
}
