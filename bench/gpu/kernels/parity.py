"""Running a call on the Triton back end and comparing it with the reference in fp64."""

import torch

from bench.gpu.kernels.cases import Call, Results
from bench.gpu.kernels.support import fresh_buffers_hold_nan
from nasc_kernels.backends import reference
from nasc_kernels.backends import triton as kernels


def assert_matches_reference(call: Call) -> Results:
    """Errors are relative to the largest entry. NaN and inf must be where the reference's are."""
    with fresh_buffers_hold_nan():
        results = call.on(kernels)
    expected = zip(call.on(reference, torch.float64), call.on(reference), strict=True)
    for position, (got, (exact, plain)) in enumerate(zip(results, expected, strict=True)):
        if plain is None:
            assert got is None, position
            continue
        assert (got.shape, got.dtype) == (plain.shape, plain.dtype), position
        if not got.is_floating_point():
            assert torch.equal(got, exact), position
            continue
        finite = exact.isfinite()
        assert torch.equal(got.isfinite(), finite), position
        if finite.any():
            got, exact, plain = got[finite], exact[finite], plain[finite]
            error, own, largest = (
                float(t.abs().max()) for t in (got - exact, plain - exact, exact)
            )
            # A 16-bit result may be a whole unit off: the interpreter truncates to bf16.
            allowed = max(1e-5 * largest, 4 * own if got.dtype == torch.float32 else 0)
            assert error <= allowed + (got.itemsize == 2) * torch.finfo(got.dtype).eps * largest, (
                f"result {position} is off by {error:.3g} of {largest:.3g}; PyTorch by {own:.3g}"
            )
    return results
