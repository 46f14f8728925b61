"""What the messages' ops share: their checks, and the passes over the edges that each makes."""

from __future__ import annotations

from collections.abc import Collection
from typing import Literal, get_args

import torch
from torch import Tensor

from nasc_kernels.backends.interface import (
    ACTIVATIONS,
    Backend,
    Csr,
    Messages,
    Sorting,
    Survey,
    cast,
    wide_dtype,
)
from nasc_kernels.backends.interface.messages import KIND, SOURCE, TARGET
from nasc_kernels.graph.pattern import Pattern, check_pattern, count_edges, edge_tensor
from nasc_kernels.graph.prepare import looked_up, prepare_pattern
from nasc_kernels.runtime import checks
from nasc_kernels.runtime.op import Grads, Output, Tensors

Reduce = Literal["sum", "mean", "max", "min"]
REDUCTIONS: tuple[Reduce, ...] = get_args(Reduce)
EXTREMES = {"sum": 0, "mean": 0, "max": 1, "min": -1}


def check_rank(name: str, proj: Tensor, most: int) -> None:
    if not 0 < proj.size(0) <= most:
        raise ValueError(
            f"{name} must have 1 to {most} rows, got {list(proj.shape)}; "
            "multiply wider edge features by it first"
        )


def check_plain_pattern(pattern: Pattern, x_src: Tensor) -> None:
    check_pattern(pattern, x_src)
    checks.check_choice("loops", pattern.loops, ("keep",))


def check_operands(inputs: Messages, pattern: Pattern, most_rank: int, kinds: int = 0) -> None:
    src, dst, edge, proj, gate, weight = inputs[:6]
    checks.check_features("src", src, ("nodes", "heads", "channels"))
    check_plain_pattern(pattern, src)
    checks.check_choice("act", inputs.act, ACTIVATIONS)
    (sources, *row), edges = src.shape, count_edges(pattern)
    counts = {TARGET: pattern.num_targets, SOURCE: sources, KIND: kinds}
    same, wide = (src.dtype,), (wide_dtype(src.dtype),)
    checks.check_optional("dst", dst, src, (counts[TARGET], *row), same)
    checks.check_optional("gate", gate, src, (counts[inputs.gate_side], *row), same)
    checks.check_optional("weight", weight, src, (edges, inputs.shape[0]), wide)
    if inputs.edge_of_kind:
        checks.check_beside("edge", edge, src, (kinds, *row), same)
    if proj is None:
        checks.check_optional("edge", edge, src, (kinds if inputs.edge_of_kind else edges, *row))
        return
    heads = 2 if inputs.second else 1
    checks.check_beside("src beside proj", src, src, (sources, heads, row[1]))
    checks.check_beside("proj", proj, src, (None, heads * row[1]), wide)
    check_rank("proj", proj, most_rank)
    checks.check_beside("edge", edge, src, (edges, proj.size(0)), wide)


def outputs_of(inputs: Messages, pattern: Pattern) -> list[Output | None]:
    """The result, and the two others of an extreme or a softmax."""
    shape, dtype = (pattern.num_targets, *inputs.shape), inputs.src.dtype
    if not inputs.extreme and inputs.temperature is None:
        return [Output(shape, dtype), None, None]
    kept = shape if inputs.extreme else (shape[0], 2, *shape[1:])
    return [Output(shape, dtype), Output(kept, wide_dtype(dtype)), Output(shape, wide_dtype(dtype))]


def forward_pass(backend: Backend, inputs: Messages, pattern: Pattern, reduce: Reduce) -> Tensors:
    csr, dtype = _by(backend, inputs, pattern, TARGET), inputs.src.dtype
    if reduce != "mean":
        return backend.messages(csr, inputs, dtype)
    total, signs, _ = backend.messages(csr, inputs, wide_dtype(dtype))
    return cast(total / _counts(csr), dtype), signs, None


def backward_passes(
    backend: Backend,
    inputs: Messages,
    pattern: Pattern,
    reduce: Reduce,
    grad: Tensor,
    saved: Tensors,
    needs: Collection[str],
) -> Grads:
    """One pass for each side that has a gradient to sum. `saved` are forward's other results."""
    pattern, (kept, shares) = looked_up(pattern), saved
    if inputs.extreme or inputs.temperature is not None:
        assert shares is not None
        grad = grad / shares
    elif not inputs.with_signs:
        kept = None
    if reduce == "mean":
        grad = cast(grad, wide_dtype(grad.dtype)) / _counts(_by(backend, inputs, pattern, TARGET))
    # For each side, the operand that each field of `MessageGrads` is the gradient of.
    of_side = {SOURCE: {"own": "src"}, TARGET: {"own": "dst"}, KIND: {}}
    of_side[inputs.gate_side]["gate"] = "gate"
    of_edges = ["proj", "weight", "temperature"]
    if inputs.edge_of_kind:
        of_side[KIND]["own"] = "edge"
    else:
        of_edges.append("edge")
    # What belongs to an edge comes from whichever pass runs anyway.
    runs_by_source = any(name in needs for name in of_side[SOURCE].values())
    of_side[SOURCE if runs_by_source else TARGET] |= {name: name for name in of_edges}
    result: Grads = {}
    for side, names in of_side.items():
        if wanted := {field: name for field, name in names.items() if name in needs}:
            if side == KIND:
                csr, given = _by_kind(backend, inputs, pattern)
            else:
                csr, given = _by(backend, inputs, pattern, side), inputs
            found = backend.messages_backward(csr, side, given, grad, kept, wanted)
            result |= {name: getattr(found, field) for field, name in wanted.items()}
    if (by_row := result.get("temperature")) is not None:
        result["temperature"] = by_row.sum(0)
    return result


def count_kinds(inputs: Messages) -> int:
    table = inputs.edge if inputs.edge_of_kind else inputs.gate if inputs.gate_of_kind else None
    return 0 if table is None else table.size(0)


def _by(backend: Backend, inputs: Messages, pattern: Pattern, side: int) -> Csr:
    with_ids = inputs.edge is not None or inputs.weight is not None or inputs.third is not None
    return prepare_pattern(backend, pattern, side == SOURCE, with_ids)


def _by_kind(backend: Backend, inputs: Messages, pattern: Pattern) -> tuple[Csr, Messages]:
    """The edges with a row for each kind, so that a table's gradient is summed in a fixed order."""
    assert inputs.third is not None
    ends, sizes = edge_tensor(pattern.edges).int(), (count_kinds(inputs), pattern.num_targets)
    sources, targets = ends[int(pattern.flip)], ends[int(not pattern.flip)]
    highest = sizes[0] - 1, sizes[1] - 1
    survey = Survey(torch.stack([inputs.third, targets]), (0, 0), highest, 0, (False, False))
    csr = backend.build(Sorting(survey, 0, *sizes, with_ids=True), None).csr
    return csr, inputs._replace(third=sources.contiguous())


def _counts(by_target: Csr) -> Tensor:
    return by_target.lengths().clamp_(min=1).view(-1, 1, 1)
