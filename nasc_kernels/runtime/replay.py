"""Makes a checkpoint's recomputation take the route that its forward pass took.

Torch matches the tensors that the two passes save by position alone. A hook or a mode that came or
went in between would change the route, and with it what is saved and which dropout is drawn.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from nasc_kernels import backends
from nasc_kernels.backends.interface import Backend
from nasc_kernels.runtime.compat import enclosing_checkpoints, may_be_checkpointed

Answer = TypeVar("Answer")


class _Tape:
    """The answers that one checkpointed call got, in order, for each question."""

    def __init__(self) -> None:
        self.answers: dict[Hashable, list[Any]] = defaultdict(list)
        self._recomputation: Hashable = None
        self._unread: dict[Hashable, Iterator[Any]] = {}

    def play(self, recomputation: Hashable, question: Hashable, default: Answer) -> Answer:
        if recomputation != self._recomputation:
            self._recomputation = recomputation
            self._unread = {key: iter(answers) for key, answers in self.answers.items()}
        return next(self._unread.get(question, iter(())), default)


def as_in_forward(question: str, asker: object, answer: Answer) -> Answer:
    """`answer`, or in a recomputation the one that `asker` got to this question the first time."""
    if torch.compiler.is_compiling() or not may_be_checkpointed():
        return answer
    key, recording = (question, id(asker)), []
    for region, recomputation in enclosing_checkpoints():
        tape = vars(region).setdefault("nasc_kernels_tape", _Tape())
        if recomputation is not None:
            answer = tape.play(recomputation, key, answer)
            break
        recording.append(tape)
    for tape in recording:
        tape.answers[key].append(answer)
    return answer


def backend_for(indices: Tensor) -> Backend:
    """`backends.for_indices`. A recomputation may run outside its forward pass's `use_backend`."""
    if may_be_checkpointed():
        return backends.for_indices(indices, as_in_forward("backend", None, backends.chosen()))
    return backends.for_indices(indices)
