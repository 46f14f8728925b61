"""`--plot`: the learning curves."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from nasc_kernels.train.errors import InputError
from nasc_kernels.train.loop.run import Curves
from nasc_kernels.train.outputs import replacing

_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def check_drawable(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"--plot needs a name that ends in {', '.join(_FORMATS)}, got {path.name}")
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError:
        raise InputError("--plot needs matplotlib: run pip install matplotlib") from None


def is_plot(path: Path) -> bool:
    """Matplotlib signs its files, but for JPEG."""
    with path.open("rb") as file:
        start = file.read(2**24)
    return b"Matplotlib" in start or (start[6:10] == b"JFIF" and b"Exif" not in start[:100])


def draw(
    path: Path, title: str, metric: str, runs: list[dict[str, Any]], curves: list[Curves]
) -> None:
    """The losses and the validation score by epoch, with a dot at the epoch that was tested."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    losses, scores = figure.subplots(1, 2)
    for index, (run, rows) in enumerate(zip(runs, curves, strict=False)):
        epochs, train, val, score = zip(*rows, strict=True) if rows else ((), (), (), ())
        losses.plot(epochs, train, "C0", alpha=0.7, label="_" * index + "training")
        losses.plot(epochs, val, "C1", alpha=0.7, label="_" * index + "validation")
        scores.plot(epochs, score, "C1", alpha=0.7)
        scores.plot(run["best_epoch"], run["val"], "ko", label="_" * index + "the epoch tested")
    for axes, label in ((losses, "loss"), (scores, f"validation {metric}")):
        axes.set(xlabel="epoch", ylabel=label)
        axes.legend()
    figure.suptitle(title, parse_math=False)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=120)
