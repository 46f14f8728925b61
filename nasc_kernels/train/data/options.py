"""What preparing the data reads of a run's settings, which in turn know the data sets."""

from __future__ import annotations

from typing import Protocol


class DataSettings(Protocol):
    """`config/settings.py` explains each."""

    @property
    def edges(self) -> str: ...

    @property
    def edge_weights(self) -> bool: ...

    @property
    def features(self) -> str: ...

    @property
    def walk_steps(self) -> int: ...

    @property
    def metric(self) -> str | None: ...

    @property
    def seed(self) -> int: ...
