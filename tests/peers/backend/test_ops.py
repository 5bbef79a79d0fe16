"""Every op in the table, on PyTorch's own samples."""

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

from tests.peers.backend.samples import check, samples_of

OURS = """
    __getitem__ _native_batch_norm_legit abs add addcdiv addcmul addmm addmv addr all amax amin any arange argmax
    argmin baddbmm bitwise_and bitwise_left_shift bitwise_right_shift
    bitwise_not bitwise_or bitwise_xor bmm cat ceil clamp clamp_max clamp_min clone
    constant_pad_nd cos cumsum diagonal diagonal_scatter div.floor_rounding div.no_rounding_mode div.trunc_rounding dot
    eq erf exp exp2 expand expm1 eye fill flip floor floor_divide full full_like gather ge gt histc index_add
    index_copy index_fill index_put index_reduce.amax index_reduce.amin index_reduce.mean index_select isinf isnan le
    linalg.solve_triangular linalg.vector_norm log log10 log1p log2 log_softmax logical_and logical_not logical_or
    logical_xor logsumexp long lt masked_fill matmul max.reduction_no_dim max.reduction_with_dim maximum mean
    min.reduction_with_dim minimum mm mul mv native_layer_norm ne neg new_full new_ones ones_like permute pow
    reciprocal remainder repeat reshape roll round rsqrt rsub scalar_tensor scatter scatter_add scatter_reduce.amax
    scatter_reduce.amin scatter_reduce.mean scatter_reduce.sum select select_scatter sigmoid sign sin slice
    slice_scatter softmax sort split split_with_sizes sqrt squeeze stack std std_mean sub sum t tan tanh topk
    torch.ops.aten._safe_softmax.default transpose tril triu trunc unbind unfold unsqueeze var var_mean where
    zeros_like
"""
LAYERS = """
    adaptive_avg_pool2d avg_pool2d avg_pool3d batch_norm conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    cross_entropy dropout elu embedding embedding_bag gelu glu group_norm hardsigmoid hardswish hardtanh instance_norm
    interpolate.bicubic interpolate.bilinear interpolate.nearest layer_norm leaky_relu linear max_pool2d max_pool3d
    mish mse_loss nll_loss pad.reflect pad.replicate relu rms_norm scaled_dot_product_attention silu smooth_l1_loss
    softplus softshrink
"""
BY_NAME = {op.full_name: op for op in op_db}
MAPPED = [*OURS.split(), *(f"nn.functional.{name}" for name in LAYERS.split())]


def run_samples(op, dtypes, most):
    """Gives how many graphs were all ours."""
    ours, cases = 0, [(dtype, False) for dtype in dtypes] + [(torch.float32, True)] * op.supports_autograd
    for dtype, gradients in (case for case in cases if case[0] in op.supported_dtypes("cpu")):
        for graph in (graph for sample in samples_of(op, dtype, most, gradients) for graph in check(op, sample)):
            reasons = [step["why"] for step in graph.steps if "why" in step]
            assert not any("a fault of ours" in why for why in reasons)
            ours += all("random" in why for why in reasons)
    return ours


@pytest.mark.peers
@pytest.mark.parametrize("name", MAPPED)
def test_a_few_samples(name):
    assert run_samples(
        BY_NAME[name], [torch.float32, torch.bfloat16, torch.int64, *[torch.bool] * ("bitwise" in name)], 3
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", MAPPED)
def test_many_samples(name):
    floats = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
    assert run_samples(BY_NAME[name], [*floats, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool], 40)
