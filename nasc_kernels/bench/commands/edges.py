"""`nasc-bench edges`: published models that compute on each edge, unchanged, after `fuse`."""

from argparse import Namespace
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

import nasc_kernels as nk
from nasc_kernels.bench.cases import published
from nasc_kernels.bench.cases.case import FUSED, compile_fixed
from nasc_kernels.bench.cases.published.problem import Problem
from nasc_kernels.bench.harness.contest import Entry, compare, race
from nasc_kernels.bench.harness.own_product import switched_off
from nasc_kernels.bench.harness.report import Row
from nasc_kernels.bench.harness.timing import Unavailable
from nasc_kernels.runtime.measure import memory_use

STOCK, COMPILED, CHECKPOINTED = "stock", "compiled", "checkpointed"
RIVALS = (COMPILED, CHECKPOINTED)


def run(args: Namespace) -> Iterator[Row]:
    default = (CHECKPOINTED,) if args.quick else RIVALS
    rivals = default if args.against is None else args.against
    for case in tqdm(published.named(args.cases or published.GROUPS), leave=False):
        problem = published.build(case, args.quick).repeated(args.copies)
        with switched_off(), at_any_size(args):
            entries = enter(case, problem.to(args.device, args.dtype), rivals)
            race(entries, args.device, args.budget)
        records = {name: entry.record for name, entry in entries.items()}
        yield {"case": case, "edges": problem.num_edges, "contenders": records}


def at_any_size(args: Namespace) -> AbstractContextManager[Any]:
    """The graphs of `--quick` are too small for `fuse` to take unless a back end is chosen."""
    backend = "cpu" if args.device.type == "cpu" else "triton"
    return nk.use_backend(backend) if args.quick else nullcontext()


def enter(case: str, problem: Problem, rivals: Collection[str] = ()) -> dict[str, Entry]:
    """Make each contender's first step, compare it with stock's in fp32, and weigh the next."""
    torch.manual_seed(0)
    torch.compiler.reset()
    device, dtype = problem.leaves()[0].device, problem.leaves()[0].dtype
    grads = [torch.randn_like(out) for out in problem.forward()]
    exact = problem.to(device, torch.float32)
    expected = _grouped(exact, exact.step([grad.float() for grad in grads]), len(grads))

    def start(name: str, entry: Entry) -> None:
        own = problem.to(device, dtype)
        call = _CONTENDERS[name](own)
        entry.step = partial(own.step, grads, call)
        with nk.record_calls() as calls:
            found = entry.step()
        compare(case, entry, _grouped(own, found, len(grads)), expected, entries.values())
        if entry.ours:
            entry.record["fused_calls"] = calls.fused
            entry.record["rewrites"] = [each for p in calls.programs for each in p.rewrites]
            entry.record["fallbacks"] = sorted({*calls.fallbacks})
        own.forward(call)  # It frees what a checkpoint's second pass has stored on the module.
        entry.record["kept_bytes"] = memory_use(partial(own.forward, call), device).kept
        entry.record["peak_bytes"] = memory_use(entry.step, device).peak

    names = [name for name in _CONTENDERS if name not in RIVALS or name in rivals]
    entries = {name: Entry(ours=name == FUSED) for name in names}
    for name, entry in entries.items():
        entry.run(partial(start, name, entry))
    return entries


def _grouped(problem: Problem, results: Sequence[Tensor], outputs: int) -> list[Tensor]:
    """The outputs as one vector, each input's gradient, and the parameters' as one vector.

    Alone, the gradient of a bias before a batch norm would be nothing but rounding noise.
    """
    flat, parameters = [t.flatten() for t in results], len(list(problem.module.parameters()))
    return [torch.cat(flat[:outputs]), *flat[outputs:-parameters], torch.cat(flat[-parameters:])]


def _compiled(problem: Problem) -> Callable[..., Any]:
    if problem.pos is not None:  # A probe spares compiling a whole model only to be refused.
        x = torch.ones(1, requires_grad=True)
        try:
            out = torch.compile(lambda x: x.sin(), backend="aot_eager")(x)
            torch.autograd.grad(out, x, create_graph=True)[0].backward()
        except RuntimeError:
            raise Unavailable("no second derivatives") from None
    return (compile_fixed if problem.fixed_shapes else torch.compile)(problem.module)


_CONTENDERS: dict[str, Callable[[Problem], Callable[..., Any]]] = {
    STOCK: lambda problem: problem.module,
    COMPILED: _compiled,
    CHECKPOINTED: lambda problem: partial(checkpoint, problem.module, use_reentrant=False),
    FUSED: lambda p: nk.fuse(p.module, include=p.include, recompute=p.recompute),
}
