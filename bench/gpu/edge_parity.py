"""`python -m bench.gpu.edge_parity [CASE ...]`: published models on the GPU, against fp64.

It takes the names of `nasc-bench edges --cases`, and needs no test framework.
"""

import sys
import traceback
from collections.abc import Iterable

import torch

import nasc_kernels as nk
from bench.gpu.parity import BOUND
from nasc_kernels.bench.cases import published


def error_of(case: str, device: str) -> float:
    """The largest relative error of the outputs and the gradients."""
    problem = published.build(case, small=True)
    exact, fused = problem.to("cpu", torch.float64), problem.to(device)
    grads = [torch.randn_like(out) for out in exact.forward()]
    expected = exact.step(grads)
    nk.fuse(fused.module, include=fused.include, recompute=fused.recompute)
    at_any_size = nk.use_backend("cpu" if device == "cpu" else "triton")
    with at_any_size, nk.record_calls() as calls:
        found = fused.step([grad.to(device, torch.float32) for grad in grads])
    is_fused = calls.fused or any(program.rewrites for program in calls.programs)
    if not is_fused:
        raise RuntimeError(f"it ran as written: {calls.fallbacks}")
    # Some gradients are zero but for rounding, as that of a bias before a batch norm.
    norms = torch.stack([each.norm() for each in expected])
    errors = torch.stack([(a.cpu() - b).norm() for a, b in zip(found, expected, strict=True)])
    return float((errors / norms.clamp(min=0.01 * norms.max())).max())


def main(device: str = "cuda", cases: Iterable[str] = published.GROUPS) -> int:
    faults = 0
    for case in published.named(cases):
        torch.manual_seed(0)
        try:
            error = error_of(case, device)
        except Exception:  # The other cases still tell something, and GPU time may be short.
            traceback.print_exc()
            error = float("nan")
        faults += not error <= BOUND
        print(f"{'ok' if error <= BOUND else 'WRONG':6}{case}: error {error:.1e}", flush=True)
    return int(faults > 0)


if __name__ == "__main__":
    raise SystemExit(main(cases=sys.argv[1:] or published.GROUPS))
