"""How much of a gain is this package's own matrix product, which only some processors use."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nasc_kernels import backends
from nasc_kernels.bench.harness.contest import Entry


def with_torchs_product(
    fused: Entry, device: torch.device, rows: int = 2**16, width: int = 128
) -> Entry | None:
    """The fused contender again, warmed up, as processors run it that use torch's product.

    That is None where a product of this many rows, and up to this width, is torch's anyway.
    """
    backend = backends.select(backends.chosen(), device.type, torch.float32)
    left = torch.empty(max(rows, width), width, device="meta")
    if fused.step is None or not backend.product_pays(left, width):
        return None
    other = Entry(True, switched_off()(fused.step))
    other.run(other.step)
    return other


@contextmanager
def switched_off() -> Iterator[None]:
    try:
        from nasc_kernels.backends.cpu.product import OWN_PRODUCT
    except ImportError:  # Without the C++ extension there is no such product.
        yield
        return
    was_on, OWN_PRODUCT.is_on = OWN_PRODUCT.is_on, False
    try:
        yield
    finally:
        OWN_PRODUCT.is_on = was_on
