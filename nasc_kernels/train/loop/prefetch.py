"""Makes mini-batches on the host while the GPU is busy with earlier ones."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

Job = TypeVar("Job")
Batch = TypeVar("Batch")

DEPTH = 2  # Batches in the making beside the one in use.


class Carrier:
    """Takes one batch's tensors to a device. This one copies them at once, if it must at all."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __call__(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device)

    def rows(self, x: Tensor, index: Tensor) -> Tensor:
        """`x[index]`, on the device."""
        return self(x.index_select(0, index))


class PinnedCarrier(Carrier):
    """Copies from pinned memory on the current stream, without waiting."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._carried: list[Tensor] = []

    def __call__(self, tensor: Tensor) -> Tensor:
        self._carried.append(tensor.pin_memory().to(self.device, non_blocking=True))
        return self._carried[-1]

    def rows(self, x: Tensor, index: Tensor) -> Tensor:
        pinned = torch.empty((index.numel(), *x.shape[1:]), dtype=x.dtype, pin_memory=True)
        return self(torch.index_select(x, 0, index, out=pinned))

    def hand_over(self, copied: torch.cuda.Event) -> None:
        """Let the current stream use the tensors, once the copies have reached `copied`."""
        user = torch.cuda.current_stream(self.device)
        user.wait_event(copied)
        for tensor in self._carried:
            tensor.record_stream(user)  # Or the next batch could take its memory too early.


def load_ahead(
    load: Callable[[Job, Carrier], Batch], jobs: Iterable[Job], device: torch.device
) -> Iterator[tuple[Job, Batch]]:
    """Each job with its batch on a GPU. One thread loads them all, in order."""
    side = torch.cuda.Stream(device)

    def work(job: Job) -> tuple[Job, Batch, Callable[[], None]]:
        with torch.cuda.stream(side):
            carrier = PinnedCarrier(device)
            return job, load(job, carrier), partial(carrier.hand_over, side.record_event())

    def oldest() -> tuple[Job, Batch]:
        job, batch, hand_over = pending.popleft().result()
        hand_over()
        return job, batch

    # A new thread starts on GPU 0, and would open a context there to pin memory.
    pool = ThreadPoolExecutor(1, "nasc-loader", torch.cuda.set_device, (side.device,))
    pending: deque[Future[tuple[Job, Batch, Callable[[], None]]]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(work, job))
            if len(pending) > DEPTH:
                yield oldest()
        while pending:
            yield oldest()
    finally:
        pool.shutdown(cancel_futures=True)
