"""Counts what a GPU would be asked to do, with CPU tensors that take the GPU's branches."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import nasc_kernels as nk
from nasc_kernels.backends.triton import launch

_NO_WORK = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "promote_types")
_WAITING = ("_local_scalar_dense", "nonzero", "equal", "bincount", "masked_select", "unique")


class Work(TorchDispatchMode):
    """`operations` are torch's and Triton's, by name; `waits` are the host's for the device."""

    def __init__(self):
        super().__init__()
        self.operations, self.waits = Counter(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        assert function.namespace == "aten", "a registered op would hide its work"
        masks = (
            [t for t in args[1] if t is not None and t.dtype == torch.bool]
            if name == "index"
            else []
        )
        self.waits += name.startswith(_WAITING) or bool(masks)
        self.operations[name] += not (function.is_view or name.startswith(_NO_WORK))
        return function(*args, **(kwargs or {}))


@contextmanager
def counting():
    work, real_launch, real_tolist = Work(), launch._launch, torch.Tensor.tolist

    def counted_launch(kernel, programs, blocks, args, constants, options):
        work.operations["merge" if constants[0] is True else kernel.__name__] += programs > 0
        with _disable_current_modes():
            real_launch(kernel, programs, blocks, args, constants, options)

    def counted_tolist(tensor):
        work.waits += 1
        return real_tolist(tensor)

    with (
        nk.use_backend("triton"),
        mock.patch.object(launch, "_launch", counted_launch),
        mock.patch.multiple(torch.Tensor, is_cpu=False, tolist=counted_tolist),
        mock.patch.object(torch._C, "_len_torch_dispatch_stack", int),  # Stay on the eager route.
        work,
    ):
        yield work
