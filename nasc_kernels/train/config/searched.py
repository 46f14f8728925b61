"""Presets that were chosen on validation data. bench/accuracy/search.py writes searched.json."""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any

FILE = Path(__file__).with_suffix(".json")


@functools.cache
def _stored() -> dict[str, dict[str, Any]]:
    return json.loads(FILE.read_text(encoding="utf-8"))


def searched(dataset: str | None, split: str, row: str) -> dict[str, Any] | None:
    """The settings for a model, or for NASC's baseline "res" or "none", if there are any."""
    return _stored().get(f"{dataset} {split} {row}") or _stored().get(f"{dataset} public {row}")
