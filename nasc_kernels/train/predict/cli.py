"""`nasc-predict`: a checkpoint and a graph in, a table of predictions out."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from nasc_kernels.train import flags
from nasc_kernels.train.config.settings import SIZE
from nasc_kernels.train.data.datasets import load_named
from nasc_kernels.train.outputs import check_kind, check_outputs
from nasc_kernels.train.predict.predictions import are_predictions, format_of
from nasc_kernels.train.predict.predictor import load_predictor
from nasc_kernels.train.ranks import device_named
from nasc_kernels.train.terminal import OneLineParser, run_command


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. The exit status is 2 for a fault in the input, and 130 if interrupted."""
    args = _parser().parse_args(argv)
    return run_command("nasc-predict", lambda: _predict(args), "add or lower --batch-size")


def _predict(args: Namespace) -> None:
    flags.check_tables(args)
    format_of(args.out)
    check_outputs(
        {"--out": args.out}, flags.input_files(args) | {"the checkpoint": args.checkpoint}
    )
    check_kind(args.out, "--out", lambda path: are_predictions(path, args.nodes is not None))
    predictor = load_predictor(args.checkpoint, device_named(args.device))
    options = {name: getattr(args, name) for name in ("embeddings", "alpha", "batch_size")}
    options |= {name: getattr(args, name) for name in flags.READING}
    data = load_named(args.dataset, args.root) if args.dataset else args.data
    found = predictor.predict(args.nodes, args.links, data=data, **options)
    found.write(args.out, args.all_probabilities)
    line = f"wrote {len(found.values):,} predictions of {found.label} to {args.out}"
    if found.test_score is not None:
        digits = 4 if found.metric == "mae" else 2
        line += (
            f"; this is the training data, with test {found.metric} {found.test_score:.{digits}f}"
        )
    print(line)


def _parser() -> ArgumentParser:
    parser = OneLineParser(
        prog="nasc-predict",
        usage="%(prog)s CHECKPOINT (--nodes FILE --links FILE | --data FILE) --out FILE [options]",
        description="Predict with a model that nasc-train saved, on its own graph or a new one.",
    )
    add = parser.add_argument
    add("checkpoint", type=flags.path, metavar="CHECKPOINT", help="what --checkpoint wrote")
    flags.add_sources(parser, required=True)
    add("--out", type=flags.path, required=True, metavar="FILE", help=".csv, .tsv or .parquet")
    add("--all-probabilities", action="store_true", help="a column for each of over 10 classes too")
    add("--embeddings", action="store_true", help="add each node's hidden features")
    add("--alpha", action="store_true", help="add NASC's α for each layer")
    text = "nodes at a time, layer by layer; 0: all. By default only a large graph is split"
    add("--batch-size", type=flags.typed(SIZE), metavar="N", help=text)
    return parser
