"""The tables of `nasc-bench models`."""

from nasc_kernels.bench.cases.case import FUSED
from nasc_kernels.bench.harness.report import (
    TORCHS_PRODUCT,
    Row,
    Table,
    graph_name,
    milliseconds,
    times,
)

STOCK, FUSED_DENSE = "stock", "fused, dense x"

# GCNII's time over FDGATII's in Kulatilleke et al.'s Table 3: a whole training run, and inference.
PAPER = {
    "cora": (10.6, 7.07),
    "citeseer": (17.9, 7.19),
    "pubmed": (4.5, 7.56),
    "chameleon": (2.5, 1.65),
    "cornell": (4.8, 2.46),
    "texas": (8.4, 3.47),
    "wisconsin": (6.4, 2.37),
}


def tables(rows: list[Row]) -> list[Table]:
    return [_times(rows, "epoch"), _times(rows, "inference"), _ratios(rows)]


def _times(rows: list[Row], phase: str) -> Table:
    lines, measured = [], []
    for row in rows:
        for name, model in row["models"].items():
            stock, fused, dense = (model[phase][kind] for kind in (STOCK, FUSED, FUSED_DENSE))
            figures = milliseconds(stock), milliseconds(fused), times(stock, fused)
            labels = graph_name(row["graph"]), name, str(model["layers"])
            lines.append([*labels, *figures, milliseconds(dense), times(stock, dense)])
            measured.append({"contenders": model[phase]})
            if TORCHS_PRODUCT in model:
                measured[-1][TORCHS_PRODUCT] = model[TORCHS_PRODUCT].get(phase)
    header = ["graph", "model", "layers", "stock PyG ms", "fused ms", "speed-up"]
    header += ["fused with dense x, ms", "its speed-up"]
    title = (
        "A training epoch: forward, loss, backward and Adam" if phase == "epoch" else "Inference"
    )
    note = (
        "The fused model skips the features' zeros; with dense x it does not. An epoch has "
        "dropout, which is slow in torch on a CPU."
    )
    table = Table(title, header, lines, 2, [note] * (phase == "epoch"))
    return table.with_product_share(measured)


def _ratios(rows: list[Row]) -> Table:
    lines = []
    for row in rows:
        deep, shallow = row["models"]["GCNII"], row["models"]["FDGATII"]
        line = [graph_name(row["graph"]), times(deep, shallow, "layers")]
        for phase, paper in zip(("epoch", "inference"), PAPER[row["preset"]], strict=True):
            line += [times(deep[phase][kind], shallow[phase][kind]) for kind in (STOCK, FUSED)]
            line.append("" if row["graph"]["generated"] else f"{paper:g}×")
        lines.append(line)
    header = ["graph", "layers", "epoch, stock", "epoch, fused", "training, paper"]
    header += ["inference, stock", "inference, fused", "inference, paper"]
    note = (
        "The paper's ratio largely reflects depth: its GCNII has many times FDGATII's layers. "
        "Its training figure is for whole runs to early stopping, on a V100."
    )
    return Table("GCNII over FDGATII", header, lines, 1, [note])
