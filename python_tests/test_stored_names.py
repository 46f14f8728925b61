"""Stored weights name `state_dict` keys, and exported programs name schemas, so those stay."""

from pathlib import Path

import torch

import nasc_kernels as nk

PINNED = (Path(__file__).parent / "fixtures/stored_names.txt").read_text().splitlines()


def test_state_dict_keys():
    modules = {
        "NASCConv": nk.nn.NASCConv(4, 5, backbone="sage", norm="batch_norm"),
        "FDGATIIConv": nk.nn.FDGATIIConv(4, variant="eq10"),
    }
    for name in ("NASC", "SGFormerNASC", "FDGATII", "GCNII"):
        modules[name] = getattr(nk.models, name)(3, 4, 1, 2)
    found = [
        f"{name}[{key!r}]: {list(tensor.shape)}"
        for name, module in modules.items()
        for key, tensor in module.state_dict().items()
    ]
    assert found == [line for line in PINNED if "::" not in line]


def test_schemas():
    """Those of the first release are pinned with its fixtures."""
    pinned = [line for line in PINNED if "::" in line]
    ops = [line.removeprefix("nasc_kernels::").partition("(")[0] for line in pinned]
    assert (
        ops and [str(getattr(torch.ops.nasc_kernels, op).default._schema) for op in ops] == pinned
    )
