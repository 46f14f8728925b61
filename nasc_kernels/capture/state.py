"""`State`: the modes of torch under which a call was deferred, and is later made."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch

from nasc_kernels.runtime import compat

_DEVICES = ("cpu", "cuda")


class State(NamedTuple):
    has_grad: bool
    in_inference: bool
    autocasts: tuple[torch.dtype | None, ...]
    saver: object
    in_transform: bool

    @staticmethod
    def now() -> State:
        autocasts = (
            torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None,
            torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None,
        )
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return State(*modes, autocasts, compat.current_saver(), compat.in_transform())

    @contextmanager
    def restored(self) -> Iterator[None]:
        if (now := State.now()) == self:
            yield
            return
        with ExitStack() as stack:
            stack.enter_context(compat.outside_transforms())
            stack.enter_context(torch.inference_mode(self.in_inference))
            stack.enter_context(torch.set_grad_enabled(self.has_grad))
            for device, then, dtype in zip(_DEVICES, self.autocasts, now.autocasts, strict=True):
                if then != dtype:
                    stack.enter_context(torch.autocast(device, then, then is not None))
            stack.enter_context(compat.without_saver())  # A checkpoint would not replay this work.
            yield
