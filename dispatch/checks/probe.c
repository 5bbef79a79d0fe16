#include "dispatch/checks/check.h"

void fc_check_probe(checker *c, const fc_probe_params *p) {
    if (!expect_buffers(c, 2) || !expect_float(c, p->dtype)) return;
    expect_input(c, 0, PRODUCT(c, p->parts, p->part_bytes));
    expect_output(c, 1, PRODUCT(c, p->parts, 2, sizeof(double)), 0);
}
