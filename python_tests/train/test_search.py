"""`--search`, and the optimizer's recipe."""

import sys
from pathlib import Path

import pytest
import torch

from nasc_kernels.models import SGFormer
from nasc_kernels.train.config.settings import Settings
from nasc_kernels.train.loop.optimizer import make_optimizer, set_rate
from nasc_kernels.train.loop.run import Run
from nasc_kernels.train.loop.search import Search
from nasc_kernels.train.ranks import Ranks
from python_tests.train import neighbourly as make

SHORT = "--hidden 8 --epochs 6 --runs 1"


@pytest.fixture
def data():
    graph = make.with_masks(make.pairs(96))
    torch.save(graph, "graph.pt")
    return graph


def test_it_keeps_the_flags_and_prints_a_choice_that_repeats_the_result(data, train, capsys):
    report = train(f"--data graph.pt {SHORT} --search 10")
    lines = capsys.readouterr().out.splitlines()
    assert sum(line.startswith("trial") for line in lines) == 10
    (chosen,) = (line.removeprefix("chosen:") for line in lines if line.startswith("chosen"))
    assert report["settings"]["hidden"] == 8
    again = train(f"--data graph.pt {SHORT} {chosen}")
    assert (again["settings"], again["test_mean"]) == (report["settings"], report["test_mean"])


def test_test_labels_do_not_move_it(data, train):
    first = train(f"--data graph.pt {SHORT} --search 5")
    data.y[data.test_mask] = (data.y[data.test_mask] + 1) % 3
    torch.save(data, "graph.pt")
    second = train(f"--data graph.pt {SHORT} --search 5")
    assert (second["settings"], second["val_mean"]) == (first["settings"], first["val_mean"])
    assert second["test_mean"] != first["test_mean"]


def test_finished_trials_are_not_trained_again(data, train, refusal, monkeypatch):
    command = f"--data graph.pt {SHORT} --search 4 --checkpoint model.pt"
    first, advance, epochs = train(command), Run.advance, []
    Path("model.pt").unlink()
    monkeypatch.setattr(Run, "advance", lambda run: (epochs.append(run.epoch), advance(run)))
    assert train(command)["settings"] == first["settings"] and len(epochs) == 6
    Path("model.pt").unlink()
    data.x[0, 0] += 1
    torch.save(data, "graph.pt")
    assert "a search on other data" in refusal(command)


def test_one_lucky_run_does_not_decide_it(monkeypatch):
    def scores(self, settings, index):
        merit = [90, 60, 60][index] if settings.layers == 3 else 80 if settings.layers == 8 else 50
        return {"metric": merit, "loss": 0}

    monkeypatch.setattr(Search, "_train", scores)
    search = Search(Settings(), (), None, Ranks(torch.device("cpu")), {}, print)
    assert (search.extend(8).layers, search.finish().layers) == (3, 8)


def test_without_optuna_it_says_what_to_install(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert "pip install optuna" in refusal("--search 2")


def test_the_global_branch_has_its_own_weight_decay():
    model = SGFormer(3, 4, 2, 2)
    settings = Settings(model="sgformer", global_weight_decay=0.25, optimizer="adamw")
    optimizer = make_optimizer(model, settings)
    decay = {id(p): g["weight_decay"] for g in optimizer.param_groups for p in g["params"]}
    for name, weight in model.named_parameters():
        assert decay[id(weight)] == (5e-4 if name.startswith(("local", "lin_out")) else 0.25)
    assert isinstance(optimizer, torch.optim.AdamW)


def test_the_rate_warms_up_and_follows_a_cosine():
    settings, rates = Settings(lr=1.0, warmup=2, epochs=6, schedule="cosine"), []
    optimizer = make_optimizer(torch.nn.Linear(1, 1), settings)
    for epoch in range(1, 7):
        set_rate(optimizer, settings, epoch)
        rates.append(optimizer.param_groups[0]["lr"])
    assert rates == pytest.approx([0.5, 1, 1, 0.8536, 0.5, 0.1464], abs=1e-4)
