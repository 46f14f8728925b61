import errno
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from nasc_kernels.train import cli, load_dataset, load_model
from nasc_kernels.train.config import presets
from nasc_kernels.train.loop import checkpoint, experiment
from nasc_kernels.train.loop.optimizer import _flush_subnormals
from nasc_kernels.train.loop.run import Run

FIXTURES = Path(__file__).parents[1] / "fixtures"
SHORT = "--hidden 8 --layers 2 --runs 2 --epochs 6"


def accuracy(model, split):
    data = load_dataset("generated")
    right = model(data.x, data.edge_index).argmax(1) == data.y
    return 100 * right[data.test_mask[:, split]].double().mean().item()


def scores(report):
    return [{**run, "seconds": None} for run in report["runs"]]


def signal_during(monkeypatch, index, epoch, *numbers):
    """Send this process signals in the middle of that epoch's first step."""
    backward, pending = Run.backward, list(numbers)

    def interrupted(run, *args):
        while pending and (run.index, run.epoch) == (index, epoch):
            signal.raise_signal(pending.pop(0))
        backward(run, *args)

    monkeypatch.setattr(Run, "backward", interrupted)


@pytest.fixture(autouse=True)
def _ctrl_c_is_live():
    """A shell starts background jobs with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize(
    "flags",
    ["--batch-size 400 --norm batch", "--model fdgatii", "--model gcnii", "--model sgformer-nasc"],
)
def test_the_checkpoint_holds_the_model_that_was_tested(train, flags):
    report = train(f"{SHORT} {flags} --checkpoint new/model.pt")
    assert torch.load("new/model.pt", weights_only=True)["format_version"] == 3
    assert accuracy(load_model("new/model.pt"), 1) == pytest.approx(report["runs"][1]["test"])
    assert [path.name for path in Path("new").iterdir()] == ["model.pt"]


@pytest.mark.parametrize(
    ("flags", "number"),
    [("--model fdgatii", signal.SIGINT), ("--batch-size 400 --norm batch", signal.SIGTERM)],
)
def test_ctrl_c_and_a_resume_give_the_uninterrupted_result(
    train, monkeypatch, capsys, flags, number
):
    expected = train(f"{SHORT} {flags} --checkpoint whole.pt")
    handler = signal.getsignal(number)
    signal_during(monkeypatch, 1, 3, number)
    command = f"{SHORT} {flags} --checkpoint cut.pt"
    assert cli.main(command.split()) == 130
    assert capsys.readouterr().err.endswith("after epoch 3; add --resume to go on from cut.pt\n")
    assert signal.getsignal(number) == handler

    assert scores(train(f"{command} --resume")) == scores(expected)
    weights = [load_model(name).state_dict() for name in ("cut.pt", "whole.pt")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_second_ctrl_c_stops_at_once_and_the_timed_checkpoint_resumes(train, monkeypatch):
    expected = train(SHORT)
    monkeypatch.setattr(experiment, "SAVE_EVERY", 0)
    signal_during(monkeypatch, 0, 4, signal.SIGINT, signal.SIGINT)
    assert cli.main(f"{SHORT} --checkpoint cut.pt".split()) == 130
    assert checkpoint.load(Path("cut.pt"))["progress"]["epoch"] == 3
    assert scores(train(f"{SHORT} --checkpoint cut.pt --resume")) == scores(expected)


def test_a_checkpoint_is_neither_overwritten_nor_resumed_with_other_settings(train, refusal):
    command = f"{SHORT} --checkpoint model.pt"
    first, saved = train(command), Path("model.pt").read_bytes()
    assert "add --resume, or choose another path" in refusal(command)
    assert "trained with --lr 0.01, not 0.5" in refusal(f"{command} --resume --lr 0.5")
    assert Path("model.pt").read_bytes() == saved
    more = train(f"{command} --resume --runs 3")
    assert more["runs"][:2] == first["runs"] and len(more["runs"]) == 3


def test_a_resume_keeps_its_settings_when_the_presets_have_changed(train, monkeypatch):
    command = f"{SHORT} --checkpoint model.pt"
    first = train(command)
    monkeypatch.setitem(presets._NASC, "generated", {"lr": 0.5, "patience": 1})
    assert train(SHORT)["settings"]["lr"] == 0.5
    assert train(f"{command} --resume --runs 3")["settings"] == first["settings"] | {"runs": 3}


def test_a_failed_write_leaves_the_old_file(monkeypatch):
    def disk_full(_, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("model.pt").write_bytes(b"old")
    monkeypatch.setattr(torch, "save", disk_full)
    with pytest.raises(ValueError, match="No space left"):
        checkpoint.save(Path("model.pt"), {})
    assert [(path.name, path.read_bytes()) for path in Path().iterdir()] == [("model.pt", b"old")]


def test_a_pipe_is_not_replaced_and_a_link_is_followed(train, refusal):
    os.mkfifo("pipe")
    assert "is not a regular file" in refusal("--json pipe")
    Path("link.pt").symlink_to("model.pt")
    train(f"{SHORT} --checkpoint link.pt")
    assert Path("pipe").is_fifo() and Path("link.pt").is_symlink() and Path("model.pt").is_file()


def test_other_files_are_refused():
    for stored, advice in [
        ({"format_version": 4}, "upgrade nasc_kernels"),
        ({"format_version": 1}, "is not a checkpoint"),
        (torch.ones(1), "is not a checkpoint"),
        (Path("code"), "cannot read"),
    ]:
        torch.save(stored, "other.pt")
        with pytest.raises(ValueError, match=advice):
            load_model("other.pt")


def test_a_version_1_checkpoint_loads_and_resumes(train):
    """The fixture is this command, stopped by Ctrl-C in epoch 20."""
    command = "--hidden 4 --layers 2 --runs 1 --lr 0.05 --checkpoint model.pt"
    shutil.copy(FIXTURES / "checkpoint_v1.pt", "model.pt")
    x, edge_index = torch.eye(16)[:3], torch.tensor([[0, 1], [1, 2]])
    expected = torch.tensor(
        [
            [2.50495, -0.63879, -1.82699, -1.53278],
            [1.73601, -0.17212, -2.26769, -1.58392],
            [-1.42498, -0.11424, 0.22513, -1.21834],
        ]
    )
    torch.testing.assert_close(load_model("model.pt")(x, edge_index), expected, rtol=0, atol=1e-4)
    (run,) = train(f"{command} --resume --epochs 21")["runs"]
    assert run["epochs"] == 21 and run["test"] > 85


def test_weight_decay_leaves_no_subnormal_numbers():
    def count_subnormals(flush):
        weight = torch.nn.Parameter(torch.linspace(-0.1, 0.1, 64))
        weight.grad, found = torch.zeros(64), 0
        optimizer = torch.optim.Adam([weight], 0.01, weight_decay=5e-4, fused=True)
        for step in range(2000):
            optimizer.step()
            flush(optimizer)
            if step % 20 == 0:
                values = torch.cat([weight, optimizer.state[weight]["exp_avg"] ** 2]).abs()
                found += int(((values > 0) & (values < torch.finfo().tiny)).sum())
        return found

    assert count_subnormals(_flush_subnormals) == 0 < count_subnormals(lambda _: None)
