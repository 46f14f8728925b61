"""The command line of `python -m bench.gpu`."""

import argparse
import math
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench.gpu import stages
from bench.gpu.runner import PASSED, SKIPPED, run_stages

_MARGIN = 0.98  # Leaves time to stop the last command and write the summary.


def main(argv: Sequence[str] | None = None) -> int:
    """0 if nothing failed or ran out of time, 1 if something did, 2 if nothing could run."""
    start = time.time()
    args = _parse(argv)

    import torch  # On the clock: these take seconds.

    from nasc_kernels.bench.harness.report import save
    from nasc_kernels.runtime.environment import describe

    out = args.out.resolve()
    try:
        if not torch.cuda.is_available():
            raise OSError(f"torch {torch.__version__} sees no GPU")
        if os.environ.get("TRITON_INTERPRET", "0") not in ("0", ""):
            raise OSError("TRITON_INTERPRET is set, so no kernel would run on the GPU: unset it")
        out.mkdir(parents=True, exist_ok=True)
        summary: dict[str, Any] = {"environment": describe(), "complete": False, "outcomes": []}
        save(summary, out / "summary.json")
    except OSError as error:
        print(f"bench.gpu: error: {error}", file=sys.stderr)
        return 2

    plan = stages.plan(out, args.root and args.root.resolve())
    chosen = [stage for stage in plan if stage.name in args.stages]
    seconds = 60 * args.minutes * _MARGIN - (time.time() - start)
    faults = []
    # The commands have sessions of their own, so only unwinding stops them.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    outcomes = run_stages(chosen, out, seconds)
    try:
        for outcome in outcomes:
            name, status, spent, detail = outcome
            print(f"{name:<18} {status:<12} {spent:4.0f} s  {detail}".rstrip(), flush=True)
            if status not in (PASSED, SKIPPED):
                faults.append(name)
            summary["outcomes"].append(outcome._asdict())
            save(summary, out / "summary.json")
    except KeyboardInterrupt:
        return 130
    finally:
        outcomes.close()
        signal.signal(signal.SIGTERM, previous)
    save(summary | {"complete": True}, out / "summary.json")
    verdict = f"Not passed: {', '.join(faults)}" if faults else "Nothing failed"
    print(f"{verdict}. Took {time.time() - start:.0f} s; logs and results are in {out}")
    return 1 if faults else 0


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench.gpu",
        description="Test, sanitize, tune and benchmark the Triton kernels, with no network.",
    )
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="for logs and results")
    add(
        "--root",
        type=Path,
        metavar="DIR",
        help="holds the real tolokers; by default it is generated",
    )
    add("--stages", nargs="+", choices=stages.NAMES, default=stages.NAMES, help="default: all")
    add("--minutes", type=float, default=8.0, help="the time for the chosen stages (default 8)")
    args = parser.parse_args(argv)
    if not 0 < args.minutes < math.inf:
        parser.error(f"--minutes must be above 0 and finite, got {args.minutes}")
    if args.root and not args.root.is_dir():
        parser.error(f"--root must be a directory, got {args.root}")
    return args
