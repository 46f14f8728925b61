"""The command line of `python -m bench.gpu`."""

import argparse
import json
import math
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from bench.gpu import stages
from bench.gpu.runner import PASSED, SKIPPED, run_stages

ARCHIVE = "gpu-results.zip"

_SAVE_EVERY = 15  # seconds


def main(argv: Sequence[str] | None = None) -> int:
    """0 if nothing failed or ran out of time, 1 if something did, 2 if nothing could run."""
    start = time.time()
    args = _parse(argv)

    import torch  # On the clock: these take seconds.

    from nasc_kernels.bench.harness.report import save
    from nasc_kernels.runtime.environment import describe

    archive = args.out.resolve() / ARCHIVE
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        summary: dict[str, Any] = {"environment": describe(), "outcomes": {}}
        try:
            if not torch.cuda.is_available():
                raise OSError(f"torch {torch.__version__} sees no GPU")
            if os.environ.get("TRITON_INTERPRET", "0") not in ("0", ""):
                raise OSError(
                    "TRITON_INTERPRET is set, so no kernel would run on the GPU: unset it"
                )
            if archive.exists():  # Stages that are run apart add up.
                shutil.unpack_archive(archive, work)
                summary["outcomes"] = json.loads((work / "summary.json").read_text())["outcomes"]
            archive.parent.mkdir(parents=True, exist_ok=True)
            save(summary | {"complete": False}, work / "summary.json")
            _pack(work, archive)
        except OSError as error:
            print(f"bench.gpu: error: {error}", file=sys.stderr)
            return 2

        plan = stages.plan(work, args.root and args.root.resolve())
        chosen, faults = [stage for stage in plan if stage.name in args.stages], []
        planned = sum(stage.seconds for stage in chosen)
        left = planned if args.minutes is None else 58 * args.minutes - (time.time() - start)
        spare = sum(stage.seconds for stage in plan) - planned if args.minutes is None else 0
        try:
            with (
                _saving(work, archive),
                closing(run_stages(chosen, work, left / planned, spare)) as outcomes,
            ):
                for name, status, spent, detail in outcomes:
                    print(f"{name:<22} {status:<12} {spent:4.0f} s  {detail}".rstrip(), flush=True)
                    if table := stages.shown(name, work):
                        print(f"\n{table}\n", flush=True)
                    faults += [name] * (status not in (PASSED, SKIPPED))
                    summary["outcomes"][name] = {
                        "status": status,
                        "seconds": spent,
                        "detail": detail,
                    }
                    save(summary | {"complete": False}, work / "summary.json")
                save(summary | {"complete": True}, work / "summary.json")
        except KeyboardInterrupt:
            return 130
    verdict = f"Not passed: {', '.join(faults)}" if faults else "Nothing failed"
    print(f"{verdict}. Took {time.time() - start:.0f} s; logs and results are in {archive}")
    return 1 if faults else 0


@contextmanager
def _saving(work: Path, archive: Path) -> Iterator[None]:
    """Pack the results every few seconds, and on any way out that lets Python unwind."""

    def keep_packing() -> None:
        while not over.wait(_SAVE_EVERY):
            _pack(work, archive)

    # The commands have sessions of their own, so only unwinding stops them.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    over, packer = threading.Event(), threading.Thread(target=keep_packing)
    packer.start()
    try:
        yield
    finally:
        over.set()
        packer.join()
        _pack(work, archive)
        signal.signal(signal.SIGTERM, previous)


def _pack(work: Path, archive: Path) -> None:
    from nasc_kernels.runtime.files import atomically  # The package imports torch.

    with atomically(archive) as draft, zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as packed:
        for path in sorted(work.iterdir()):
            with suppress(FileNotFoundError):  # A running command may rename its draft.
                packed.write(path, path.name)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench.gpu",
        description="Test, sanitize, tune and benchmark the Triton kernels, with no network.",
    )
    add = parser.add_argument
    add("--out", type=Path, default=Path("gpu-results"), metavar="DIR", help=f"for {ARCHIVE}")
    add(
        "--root",
        type=Path,
        metavar="DIR",
        help="holds the real tolokers; by default it is generated",
    )
    add("--stages", nargs="+", choices=stages.NAMES, default=stages.NAMES, help="default: all")
    add("--minutes", type=float, help="the time for the chosen stages together")
    args = parser.parse_args(argv)
    if args.minutes is not None and not 0 < args.minutes < math.inf:
        parser.error(f"--minutes must be above 0 and finite, got {args.minutes}")
    if args.root and not args.root.is_dir():
        parser.error(f"--root must be a directory, got {args.root}")
    return args
