"""The processes that train together under `torchrun`. One process alone is the plain case."""

from __future__ import annotations

import math
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
from torch import Tensor, distributed
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from nasc_kernels.train.errors import InputError

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Ranks:
    """This process's place in the group. With `size` above 1, all must make the same calls."""

    device: torch.device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    hosts: distributed.ProcessGroup | None = None  # The same processes, for data on their CPUs.

    @property
    def is_first(self) -> bool:
        """The one process that prints and writes."""
        return self.rank == 0

    def wrap(self, model: Module) -> Module:
        return model if self.size == 1 else DistributedDataParallel(model)

    def deal(
        self, items: Tensor, batch_size: int, generator: torch.Generator
    ) -> Iterator[tuple[Tensor, bool]]:
        """This process's batches for an epoch, each with whether it counts.

        Every process gets equally many, so that none waits for ever: where items run out, it gets
        a batch that does not count. Sizes are evened out, as batch norm fails on a lone last item.
        `generator` must be in the same state in every process.
        """
        steps = math.ceil(items.numel() / (batch_size * self.size)) if batch_size else 1
        if steps > 1:
            items = items[torch.randperm(items.numel(), generator=generator).to(items.device)]
        for joined in items.tensor_split(steps):
            batch = joined.tensor_split(self.size)[self.rank]
            yield (batch, True) if batch.numel() else (joined, False)

    def mean(self, count: int) -> Tensor | float:
        """The mean of a count over the processes, on the device so that nothing waits for it."""
        if self.size == 1:
            return max(count, 1)
        total = torch.tensor(count, device=self.device)
        distributed.all_reduce(total)
        return total.clamp(min=1) / self.size

    def gather(self, value: _Value) -> list[_Value]:
        """Every process's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, self.hosts)
        return values

    def share(self, count: int, rank: int | None = None) -> slice:
        """This process's run of `count` things, or another's."""
        rank = self.rank if rank is None else rank
        return slice(count * rank // self.size, count * (rank + 1) // self.size)

    def complete(self, rows: Tensor) -> None:
        """Fill in the other processes' shares of the rows."""
        for rank in range(self.size if self.size > 1 else 0):
            group = self.hosts if rows.is_cpu else None
            distributed.broadcast(rows[self.share(rows.size(0), rank)], rank, group)

    def align_buffers(self, model: Module) -> None:
        """Give all processes the first one's batch-norm statistics, as DDP does before a step."""
        if self.size > 1:
            for buffer in model.buffers():
                distributed.broadcast(buffer, 0)

    @contextmanager
    def together(self) -> Iterator[None]:
        """An `InputError` in any process is raised in all, so that none waits for the others."""
        fault = None
        try:
            yield
        except InputError as error:
            fault = error
        for message in self.gather(fault and str(fault)):
            if message is not None:
                raise fault or InputError(message)


@contextmanager
def join(device_name: str) -> Iterator[Ranks]:
    """Join the group that `torchrun` describes, if there is one: NCCL on GPUs, gloo on CPUs."""
    size, local_rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("LOCAL_RANK", 0))
    device = device_named(device_name, local_rank)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if size == 1:
        yield Ranks(device)
        return
    is_ours = not distributed.is_initialized()  # A program that calls `main` may have its own.
    if is_ours:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        # A process may wait here for hours, while another downloads data. NCCL would give up.
        hosts = distributed.new_group(backend="gloo", timeout=timedelta(days=1))
        ranks = Ranks(device, distributed.get_rank(), size, local_rank, hosts)
        if device.type == "cuda":
            _check_own_gpus(ranks)
        yield ranks
    finally:
        if is_ours:
            distributed.destroy_process_group()


def _check_own_gpus(ranks: Ranks) -> None:
    visible = [os.environ.get(f"{maker}_VISIBLE_DEVICES") for maker in ("CUDA", "HIP")]
    places = ranks.gather((socket.gethostname(), *visible, ranks.device))
    if len(set(places)) < len(places):
        raise InputError(
            f"several processes were given {ranks.device}: use --device cuda, for a GPU each"
        )


def device_named(name: str, local_rank: int = 0) -> torch.device:
    kind, _, index = name.lower().partition(":")
    if kind == "cpu" and not index:
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise InputError(f"--device must be cpu, cuda or cuda:N, got {name!r}")
    number, count = int(index or local_rank), torch.cuda.device_count()
    if number >= count:
        raise InputError(
            f"--device {name} needs GPU {number}, but torch sees {count} GPUs: use --device cpu"
            + (", or no more processes than GPUs" if count else "")
        )
    return torch.device("cuda", number)
