"""Whether up to three tensors equal their copies, in one launch and one wait.

The programs take turns along each pair. Each writes a verdict of its own, with a bit for each pair
that differs, so nothing has to be zeroed first.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from nasc_kernels.backends.triton.blocks import run_positions
from nasc_kernels.backends.triton.launch import RUN_LENGTH, launch_runs

_RUNS_A_TURN = tl.constexpr(4)
_TURN = _RUNS_A_TURN.value * RUN_LENGTH
_MAX_PROGRAMS = 2**10  # Enough to fill a GPU, and few enough for the host to read.
_ABSENT = (None, None, 0)


@triton.jit
def _differs(
    given_ptr: tl.tensor, copy_ptr: tl.tensor, size: tl.tensor, TURN: tl.constexpr
) -> tl.tensor:
    found = tl.zeros((TURN,), tl.int32)
    turn = tl.program_id(0).to(tl.int64)
    while turn * TURN < size:
        at = run_positions(turn, TURN)
        given, copy = tl.load(given_ptr + at, at < size, 0), tl.load(copy_ptr + at, at < size, 0)
        found |= (given != copy).to(tl.int32)
        turn += tl.num_programs(0)
    return tl.max(found)


@triton.jit(do_not_specialize=["first_size", "second_size", "third_size"])
def _compare_kernel(
    verdicts_ptr: tl.tensor,
    first_ptr: tl.tensor,
    first_copy_ptr: tl.tensor,
    first_size: tl.tensor,
    second_ptr: tl.tensor,
    second_copy_ptr: tl.tensor,
    second_size: tl.tensor,
    third_ptr: tl.tensor,
    third_copy_ptr: tl.tensor,
    third_size: tl.tensor,
    RUN: tl.constexpr,
) -> None:
    verdict = _differs(first_ptr, first_copy_ptr, first_size, _RUNS_A_TURN * RUN)
    if second_ptr is not None:
        verdict |= _differs(second_ptr, second_copy_ptr, second_size, _RUNS_A_TURN * RUN) << 1
    if third_ptr is not None:
        verdict |= _differs(third_ptr, third_copy_ptr, third_size, _RUNS_A_TURN * RUN) << 2
    tl.store(verdicts_ptr + tl.program_id(0), verdict)


def same_contents(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[bool]:
    args: list[Tensor | int | None] = []
    longest = differing = 0
    for tensor, copy in pairs:
        size = copy.numel()
        args += (tensor.contiguous(), copy, size)
        longest = max(longest, size)
    if longest:
        programs = min(-(-longest // _TURN), _MAX_PROGRAMS)
        verdicts = copy.new_empty(programs, dtype=torch.int32)
        absent = _ABSENT * (3 - len(pairs))
        launch_runs(_compare_kernel, programs * RUN_LENGTH, verdicts, *args, *absent)
        for verdict in set(verdicts.tolist()):
            differing |= verdict
    return [not differing & 1, not differing & 2, not differing & 4][: len(pairs)]
