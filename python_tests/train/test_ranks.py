"""Two gloo processes on loopback."""

import json
import os
import socket
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from nasc_kernels.train.ranks import Ranks, _check_own_gpus
from python_tests.train import neighbourly as make
from python_tests.train.rank_worker import SEEDS, evaluation, gradients

CPU = torch.device("cpu")


def in_two_processes(folder, *command, by_torchrun=False):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = {"GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": str(Path(__file__).parents[2])}
    launcher = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1"
    launcher += f" --master-port {port}"
    if not by_torchrun:  # The command forks, which spares two imports of torch.
        environment |= {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        launcher, environment["OMP_NUM_THREADS"] = "", "1"
    done = subprocess.run(
        [sys.executable, *launcher.split(), *command],
        cwd=folder,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    graphs = {part: [make.pairs(10) for _ in range(3)] for part in ("train", "val", "test")}
    torch.save(graphs, folder / "graphs.pt")
    (folder / "stdout").write_text(in_two_processes(folder, "-m", "python_tests.train.rank_worker"))
    return folder


@pytest.fixture(scope="module")
def reports(folder):
    return [torch.load(folder / f"report{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", ["blocks", "fdgatii", "partitions", "whole", "uneven", "tables"])
def test_ranks_finish_with_equal_weights(reports, name):
    first, second = (report[name] for report in reports)
    assert first["status"] == second["status"] == 0
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_the_gradient_is_one_processs_on_the_joined_batch(reports):
    """Seven seeds fall into four and three, and one seed leaves a rank with none."""
    expected = [gradients(Ranks(CPU), seeds) for seeds in (SEEDS, SEEDS[:1])]
    for report in reports:
        torch.testing.assert_close(report["gradients"], expected, rtol=1e-5, atol=1e-7)


def test_the_ranks_share_the_evaluation(reports):
    logits, calls = evaluation(Ranks(CPU))
    for report in reports:
        torch.testing.assert_close(report["evaluation"], (logits, calls // 2))


@pytest.mark.parametrize("others", ["cuda:0", "cuda:1"])
def test_two_ranks_on_one_gpu_are_refused(others, monkeypatch):
    monkeypatch.setattr(Ranks, "gather", lambda _, own: [own, (*own[:-1], torch.device(others))])
    refusal = pytest.raises(
        ValueError, match="several processes were given cuda:0: use --device cuda"
    )
    with refusal if others == "cuda:0" else nullcontext():
        _check_own_gpus(Ranks(torch.device("cuda:0"), size=2))


def test_only_one_rank_writes_and_prints(folder):
    assert sorted(path.name for path in (folder / "rank0").iterdir()) == ["a.json", "a.pt", "b.pt"]
    assert not list((folder / "rank1").iterdir())
    assert json.loads((folder / "rank0/a.json").read_text())["processes"] == 2
    assert (folder / "stdout").read_text().count("gcnii on generated") == 1


def test_one_ranks_fault_or_signal_stops_both_and_they_resume(reports):
    for report in reports:
        statuses = [report[name]["status"] for name in ("refused", "stopped", "resumed")]
        assert statuses == [2, 130, 0]
        weights = (report[name]["weights"] for name in ("resumed", "unstopped"))
        torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize(("count", "batch_size"), [(1, 4), (7, 1), (9, 4), (100, 7), (5, 0)])
def test_every_item_is_dealt_once_in_equally_many_batches(size, count, batch_size):
    hands = [
        list(Ranks(CPU, rank, size).deal(torch.arange(count), batch_size, torch.Generator()))
        for rank in range(size)
    ]
    batches = [batch for hand in hands for batch, counts in hand if counts]
    assert len({len(hand) for hand in hands}) == 1
    assert sorted(torch.cat(batches).tolist()) == list(range(count))
    assert max(map(len, batches)) <= (batch_size or count)


@pytest.mark.slow
def test_the_command_itself_runs_under_torchrun(tmp_path):
    command = "-m nasc_kernels.train --batch-size 100 --runs 1 --epochs 10 --json report.json"
    in_two_processes(tmp_path, *command.split(), by_torchrun=True)
    assert json.loads((tmp_path / "report.json").read_text())["test_mean"] > 95
