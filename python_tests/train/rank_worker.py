"""The processes of test_ranks.py. Each works in a folder of its own and reports to the parent."""

import os
import signal
from pathlib import Path

import torch

import nasc_kernels as nk
from nasc_kernels.train import cli, load_dataset
from nasc_kernels.train.config.settings import Settings
from nasc_kernels.train.data.problem import prepare
from nasc_kernels.train.loop.feeds import make_feed
from nasc_kernels.train.loop.prefetch import Carrier
from nasc_kernels.train.loop.run import Run
from nasc_kernels.train.ranks import join

SEEDS = torch.arange(0, 70, 10)
CHURN = Path(__file__).parents[2] / "examples/churn"
SMALL = "--hidden 8 --layers 2 --runs 1 --epochs 3"
COMMANDS = {
    "blocks": f"{SMALL} --batch-size 120 --fanout 3,3 --norm batch --checkpoint a.pt --json a.json",
    "fdgatii": f"{SMALL} --model fdgatii --batch-size 200",
    "partitions": f"{SMALL} --model sgformer-nasc --batch-size 250",
    "whole": f"{SMALL} --model gcnii",
    "uneven": f"{SMALL} --data ../graphs.pt --batch-size 1",
    "tables": f"{SMALL} --nodes {CHURN}/people.csv --links {CHURN}/friends.csv --label churned",
    "refused": f"{SMALL} --checkpoint a.pt",
    "stopped": f"{SMALL} --batch-size 200 --checkpoint b.pt",
    "resumed": f"{SMALL} --batch-size 200 --checkpoint b.pt --resume",
    "unstopped": f"{SMALL} --batch-size 200",
}


def gradients(ranks, seeds):
    """The gradient of the one batch that the processes share `seeds` out in."""
    settings = Settings(hidden=8, layers=2, dropout=0.0, batch_size=99, fanout=(-1, -1))
    problem = prepare(load_dataset("generated"), settings)
    run = Run(settings, problem, make_feed(problem, settings, ranks.device), ranks, 0)
    ((items, counts),) = ranks.deal(seeds, settings.batch_size, torch.Generator())
    run.backward(run.feed.load(items, 0, Carrier(ranks.device)), counts)
    return [parameter.grad for parameter in run.model.parameters()]


def evaluation(ranks):
    """The validation logits of a mini-batch model, and the kernel calls that they took here."""
    settings = Settings(hidden=8, layers=2, batch_size=100)
    problem = prepare(load_dataset("generated"), settings)
    run = Run(settings, problem, make_feed(problem, settings, ranks.device), ranks, 0)
    with nk.record_calls() as record:
        return run.feed.predict(run.model.eval(), "val", 0, ranks)[0], record.fused


def main(rank):
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
    report = {}
    Path(f"rank{rank}").mkdir()
    os.chdir(f"rank{rank}")
    advance = Run.advance

    def watched(run):
        if (name, rank, run.epoch) == ("stopped", 1, 1):
            signal.raise_signal(signal.SIGINT)
        advance(run)
        report[name]["weights"] = run._weights()
        report[name].setdefault("first", report[name]["weights"])

    Run.advance = watched
    with join("cpu") as ranks:
        report["gradients"] = [gradients(ranks, seeds) for seeds in (SEEDS, SEEDS[:1])]
        report["evaluation"] = evaluation(ranks)
        for name, command in COMMANDS.items():
            report[name] = {}
            report[name]["status"] = cli.main(command.split())
    torch.save(report, f"../report{rank}.pt")


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
