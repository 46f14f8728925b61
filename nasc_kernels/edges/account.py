"""`Account`: what an edge program got, and what stopped it."""

from __future__ import annotations

from dataclasses import dataclass, field

from nasc_kernels.edges.expression import NARROW
from nasc_kernels.routing.reasons import Reason, Why
from nasc_kernels.runtime.records import Way


@dataclass
class Account:
    """What the program has done for one module's call.

    Attributes:
        obstacle: The width of the widest tensor that was made whole, and why.
        widest, gathered: The widths of the widest that was spared, and of the widest gather.
        has_inner: Whether a layer inside the module ran an edge program.
    """

    ways: dict[Way, None] = field(default_factory=dict)
    rewrites: dict[str, None] = field(default_factory=dict)
    obstacle: tuple[int, Reason] | None = None
    widest: int = 0
    gathered: int = 0
    has_inner: bool = False

    @property
    def reason(self) -> Reason | None:
        """The obstacle, unless it is small beside what was spared."""
        if self.obstacle is None:
            return None
        width, reason = self.obstacle
        if self.has_inner and reason.kind is Why.NOTHING_GATHERED:
            return None
        is_minor = width < max(self.gathered, 1) or width < min(self.widest, NARROW + 1)
        is_minor = is_minor or 4 * width <= self.widest
        return None if self.widest and (is_minor or reason.kind is Why.KEPT) else reason

    def spared(self, way: Way, width: int) -> None:
        self.ways[way], self.widest = None, max(self.widest, width)

    def stopped(self, width: int, reason: Reason) -> None:
        if self.obstacle is None or width > self.obstacle[0]:
            self.obstacle = width, reason
