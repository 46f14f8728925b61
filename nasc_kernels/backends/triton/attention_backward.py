"""Backward of edge attention: a pass by target, then one by source. Both recompute the scores."""

from torch import Tensor

from nasc_kernels.backends.interface import Attention, AttentionGrads, Csr
from nasc_kernels.backends.triton.attention_by_source import pass_by_source
from nasc_kernels.backends.triton.attention_by_target import pass_by_target
from nasc_kernels.backends.triton.padding import padded
from nasc_kernels.backends.triton.score import padded_inputs


def attention_backward(
    by_target: Csr,
    by_source: Csr,
    inputs: Attention,
    stats: Tensor,
    grad_out: Tensor,
    grad_weights: Tensor | None,
) -> AttentionGrads:
    gathered, tile = padded_inputs(by_target, inputs)
    grad_out = padded(grad_out, tile)
    grad_key_dst, softmax = pass_by_target(
        by_target, inputs, gathered, stats, grad_out, grad_weights
    )
    grad_x, grad_key_src, grad_att, grad_edge, grad_proj = pass_by_source(
        by_source, inputs, gathered, softmax, grad_out, grad_weights
    )
    return AttentionGrads(grad_x, grad_key_src, grad_key_dst, grad_att, grad_edge, grad_proj)
