"""`public_api.txt` pins what the users' docs show, and nothing else. Each line is a promise."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest
import torch_geometric.nn as pyg

import nasc_kernels as nk
import nasc_kernels.train
from nasc_kernels.bench import cli as bench_cli
from nasc_kernels.fusion.compare import Comparison
from nasc_kernels.runtime.records import CallRecord
from nasc_kernels.train import cli as train_cli
from nasc_kernels.train.predict import cli as predict_cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *set(ROOT.glob("docs/*.md")) - {ROOT / "docs/development.md"}]
CODE = " ".join(
    code for page in PAGES for code in re.findall(r"```.*?```|`[^`]+`", page.read_text(), re.S)
)
MODULES = (nk, nk.nn, nk.ops, nk.models, nasc_kernels.train)
DROP_INS = [name for name in nk.nn.__all__ if hasattr(pyg, name)]


def is_shown(name):
    return re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", CODE) is not None


def signature(function):
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def members(cls):
    """A layer or model shows its call and its own methods, but not those that PyG defines."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("nasc_kernels")]
    is_module = hasattr(cls, "forward")
    for key in {key for base in ours for key in vars(base) if not key.startswith("_")}:
        member = getattr(cls, key, None)
        is_hidden = is_module and (not callable(member) or hasattr(pyg.MessagePassing, key))
        if key == "forward" or (not is_hidden and is_shown(key)):
            yield key + (signature(member) if callable(member) else "")


def names():
    for module in MODULES:
        for key in module.__all__:
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            is_ours = key not in DROP_INS
            yield name + (signature(value) if callable(value) and is_ours else "")
            if inspect.isclass(value) and is_ours:
                yield from (f"{name}.{member}" for member in members(value))
    for cls in (Comparison, CallRecord):
        fields = (field.name for field in dataclasses.fields(cls))
        yield from (f"{cls.__name__}.{name}" for name in fields if is_shown(name))


def flags(capsys):
    def help_of(cli, *words):
        with pytest.raises(SystemExit, match="0"):
            cli.main([*words, "--help"])
        return capsys.readouterr().out

    commands = [("nasc-train", train_cli), ("nasc-predict", predict_cli)]
    for word in re.findall(r"^    (\w+)  ", help_of(bench_cli), flags=re.M):
        commands.append(("nasc-bench", bench_cli, word))
    for name, cli, *words in commands:
        command = " ".join([name, *words])
        for flag in re.findall(r"^  (--[\w-]+)", help_of(cli, *words), flags=re.M):
            if is_shown(flag):
                yield f"{command} {flag}"


def test_the_docs_show_every_exported_name():
    assert [key for module in MODULES for key in module.__all__ if not is_shown(key)] == []


def test_the_pinned_api_is_what_the_docs_show(capsys):
    pinned = set(Path(__file__).with_name("public_api.txt").read_text().splitlines())
    found = {*names(), *flags(capsys)}
    assert sorted(pinned - found) == [], "these have changed, gone, or left the docs"
    assert sorted(found - pinned) == [], "the docs show these, so pin them"


@pytest.mark.parametrize("name", DROP_INS)
def test_drop_ins_take_pygs_arguments(name):
    ours, theirs = getattr(nk.nn, name), getattr(pyg, name)
    assert ours.__init__ is theirs.__init__ and signature(ours.forward) == signature(theirs.forward)
