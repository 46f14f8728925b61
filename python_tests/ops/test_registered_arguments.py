"""A registered op refuses its arguments, or computes the reference's result from them.

New buffers are filled with NaN meanwhile, so an unwritten one shows. The sanitizers' lane runs
this file too, where a read outside a tensor ends the process.
"""

import pytest
import torch
from hypothesis import strategies as st

from bench.gpu.kernels.support import fresh_buffers_hold_nan
from python_tests.ops.test_registration import CALLS, Capture
from python_tests.support import (
    assert_accurate,
    device_of,
    explore,
    leaves_of,
    on_kernels,
    running,
)

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int32, torch.int64, torch.uint8]


def captured(case):
    with Capture() as capture:
        sum(out.square().sum() for out in leaves_of(CALLS[case]())).backward()
    return capture.calls


def spoiled(draw, value, others):
    """Something else that the schema lets through in this value's place."""
    pick = lambda *choices: draw(st.sampled_from(choices))  # noqa: E731
    if isinstance(value, list):
        at = draw(st.integers(0, len(value)))
        return [
            *value[:at],
            *[spoiled(draw, item, others) for item in value[at : at + 1]],
            *value[at + 1 :],
        ][: pick(None, None, None, -1)]
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return pick(0, -1, value - 1, value + 1, 60, 2**31)
    if isinstance(value, float):
        return pick(0.0, -1.0, 1.0, 2.0, 0.25)
    if isinstance(value, str):
        return pick("keep", "add", "replace", "complete", "interface", "sum", "min", "silu")
    if isinstance(value, torch.dtype):
        return pick(*DTYPES)
    if value is None:
        return pick(*others)
    axis = draw(st.integers(0, value.dim() - 1))
    return pick(
        lambda: value.narrow(axis, 0, pick(0, 1, value.size(axis) // 2) if value.numel() else 0),
        lambda: torch.cat([value, value], axis),
        lambda: value.to(pick(*DTYPES)),
        lambda: value.narrow(axis, 0, min(value.size(axis), 1)).expand(value.shape),
        lambda: value.transpose(0, -1).contiguous().transpose(0, -1),
        lambda: value.flatten(),
        lambda: value[None],
        lambda: value + pick(-1, 1, 50),
        lambda: pick(*others),
        lambda: None,
    )()


def moved(value, device):
    if isinstance(value, (list, tuple)):
        return [moved(item, device) for item in value]
    return value.detach().to(device) if isinstance(value, torch.Tensor) else value


@pytest.mark.sampled(at_most=6)
@on_kernels
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("case", CALLS)
def test_any_arguments(backend, case, direction):
    op, valid = captured(case)[direction == "backward"]
    valid, names = moved(valid, device_of(backend)), [a.name for a in op._schema.arguments]
    tensors = [value for value in valid if isinstance(value, torch.Tensor)]

    def check(draw):
        arguments = dict(zip(names, valid, strict=True))
        changing = st.sampled_from([name for name in names if name != "backend"])
        changed = draw(st.lists(changing, min_size=1, max_size=2, unique=True))
        for name in changed:
            arguments[name] = spoiled(draw, arguments[name], tensors)
        try:
            with fresh_buffers_hold_nan(), running(backend) as record:
                record.fused = 1  # Only a layer's forward counts itself.
                found = op(**arguments | {"backend": backend})
        except (TypeError, ValueError, IndexError):
            return
        except RuntimeError as error:
            assert "Expected a value of type" in str(error) or "Unable to cast" in str(error)
            return
        # Backward trusts that the saved outputs belong to the arguments; else only NaN is compared.
        expected = op(**arguments | {"backend": "reference"})
        assert [(t.shape, t.dtype) for t in found] == [(t.shape, t.dtype) for t in expected]
        for mine, theirs in zip(leaves_of(found), leaves_of(expected), strict=True):
            if (
                direction == "forward" and (theirs.abs() < 1e30).all()
            ):  # Not an empty row's maximum.
                assert_accurate([mine], [theirs], bound=1e-4 if mine.itemsize > 2 else 2e-2)
            assert not mine.isnan().any() or not theirs.isfinite().all(), changed

    explore(backend, check, 150)


def test_a_program_traced_with_fixed_sizes_is_refused_on_other_features():
    op, args = captured("spmm")[0]
    with pytest.raises(ValueError, match=r"num_sources is 12 but the features have 5 rows.*trace"):
        op(args[0][:5], *args[1:])
    with pytest.raises(ValueError, match=r"backend must be one of .* got 'interface'"):
        op(*args[:-1], "interface")
