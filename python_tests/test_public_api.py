"""Every public name is a promise. `public_api.txt` may gain lines, but keeps the ones it has."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest
import torch
import torch_geometric.nn as pyg

import nasc_kernels as nk
import nasc_kernels.train
from nasc_kernels.bench import cli as bench_cli
from nasc_kernels.fusion.compare import Comparison
from nasc_kernels.runtime.records import CallRecord
from nasc_kernels.train import cli as train_cli
from nasc_kernels.train.predict import cli as predict_cli
from python_tests.support import DROP_INS

TWINS = [*DROP_INS, "RGCNConv", "FastRGCNConv"]
PINNED = Path(__file__).with_name("public_api.txt").read_text().splitlines()


def signature(function):
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def members(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("nasc_kernels")]
    for key in sorted({key for base in ours for key in vars(base) if not key.startswith("_")}):
        member = getattr(cls, key, None)
        if key not in ("propagate", "edge_updater", "collect", "edge_collect"):  # PyG makes these.
            yield f"{name}.{key}" + (signature(member) if callable(member) else "")


def signatures():
    for module in (nk, nk.nn, nk.ops, nk.models, nasc_kernels.train):
        for key in module.__all__:
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            yield name + (signature(value) if callable(value) and key not in TWINS else "")
            if inspect.isclass(value):
                yield from members(name, value)
    for cls in (Comparison, CallRecord):
        yield from (f"{cls.__name__}.{field.name}" for field in dataclasses.fields(cls))


def state_dict_keys():
    modules = {
        "NASCConv": nk.nn.NASCConv(4, 5, backbone="sage", norm="batch_norm"),
        "FDGATIIConv": nk.nn.FDGATIIConv(4, variant="eq10"),
    }
    for name in ("NASC", "SGFormerNASC", "FDGATII", "GCNII"):
        modules[name] = getattr(nk.models, name)(3, 4, 1, 2)
    for name, module in modules.items():
        yield from (f"{name}[{k!r}]: {list(v.shape)}" for k, v in module.state_dict().items())


def flags(capsys):
    commands = [("nasc-train", train_cli, []), ("nasc-predict", predict_cli, [])]
    benchmarks = ("layers", "models", "overhead", "scaling", "steps", "coverage", "small", "edges")
    commands += [("nasc-bench", bench_cli, [word]) for word in benchmarks]
    for name, cli, words in commands:
        with pytest.raises(SystemExit):
            cli.main([*words, "--help"])
        listed = re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, flags=re.M)
        yield from (" ".join([name, *words, flag]) for flag in listed)


def schemas():
    """Exported programs name these. Those of the first release are pinned with its fixtures."""
    for name in (
        "messages",
        "messages_backward",
        "edge_dot",
        "edge_dot_backward",
        "skip_mix",
        "skip_mix_backward",
    ):
        yield str(getattr(torch.ops.nasc_kernels, name).default._schema)


def extends(new, old):
    """Whether every call that fits the signature `old` means the same for `new`."""
    (name, _, old), (other, _, new) = old.partition("("), new.partition("(")
    if name != other or not old or not new or "::" in name:
        return False
    old, new = (inspect.signature(eval(f"lambda {text[:-1]}: 0")).parameters for text in (old, new))
    by_position = [[p for p in each.values() if p.kind < p.KEYWORD_ONLY] for each in (old, new)]
    added = [p for key, p in new.items() if key not in old and p.kind != p.VAR_KEYWORD]
    return (
        by_position[1][: len(by_position[0])] == by_position[0]
        and all(key in new and new[key].default == p.default for key, p in old.items())
        and all(p.default is not p.empty for p in added)
    )


@pytest.mark.parametrize(
    ("new", "verdict"),
    [
        ("f(a, b=1, d=0, *, c=2, e=3)", True),
        ("f(a, d=0, b=1, *, c=2)", False),
        ("f(a, b=1, *, c=3)", False),
        ("f(a, b=1, *, c=2, e)", False),
        ("f(a, b=1)", False),
    ],
)
def test_what_extends_a_signature(new, verdict):
    assert extends(new, "f(a, b=1, *, c=2)") == verdict


def test_the_public_api_is_the_pinned_one(capsys):
    found = [*signatures(), *schemas(), *state_dict_keys(), *flags(capsys)]
    broken = [
        old for old in PINNED if old not in found and not any(extends(new, old) for new in found)
    ]
    assert broken == [], "these promises are broken"
    assert [line for line in found if line not in PINNED] == [], "pin these, or make them private"


@pytest.mark.parametrize("name", TWINS)
def test_drop_ins_take_pygs_arguments(name):
    ours, theirs = getattr(nk.nn, name), getattr(pyg, name)
    assert ours.__init__ is theirs.__init__ and signature(ours.forward) == signature(theirs.forward)
