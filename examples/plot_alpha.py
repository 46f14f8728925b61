"""What NASC's gate learns: α against degree and local homophily, layer by layer.

    python examples/plot_alpha.py [HOMOPHILIC HETEROPHILIC] [--root DIR]

α is the share of a node's own features in its skip term. A node's local homophily is the share of
its neighbours that have its class. Name two data sets, such as Cora and Actor, or leave them out
for generated graphs. The picture goes to alpha.png, and needs matplotlib.
"""

import argparse

import torch
from matplotlib.figure import Figure
from torch_geometric.utils import degree, scatter, to_undirected

from nasc_kernels.models import NASC
from nasc_kernels.train import load_dataset

LAYERS = 3


def generated(is_homophilic):
    data = load_dataset("generated")
    if not is_homophilic:  # The features tell the class, and the edges join nodes at random.
        data.x[torch.arange(data.num_nodes), data.y] += 2
        data.edge_index = torch.randint_like(data.edge_index[:, ::2], data.num_nodes)
    return data


def learn(data):
    """The test accuracy, and each layer's α for every node."""
    train, test = (m.view(data.num_nodes, -1)[:, 0] for m in (data.train_mask, data.test_mask))
    model = NASC(data.num_features, 32, LAYERS, int(data.y.max()) + 1, dropout=0.5)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    for _ in range(50):
        optimizer.zero_grad()
        logits = model(data.x, data.edge_index)
        torch.nn.functional.cross_entropy(logits[train], data.y[train]).backward()
        optimizer.step()
    with torch.no_grad():
        is_right = model.eval()(data.x, data.edge_index).argmax(1) == data.y
        return is_right[test].float().mean().item(), model.alphas(data.x, data.edge_index)


def draw(row, name, data, alphas):
    sources, targets = data.edge_index
    agrees = (data.y[sources] == data.y[targets]).float()
    homophily = scatter(agrees, targets, dim_size=data.num_nodes, reduce="mean")
    groups = {  # Nodes are grouped by these rounded values.
        "degree": (2 * degree(targets, data.num_nodes).clamp(min=1).log2()).round().div(2).exp2(),
        "local homophily": (5 * homophily).round() / 5,
    }
    for axes, (label, values) in zip(row, groups.items(), strict=True):
        levels, group = values.unique(return_inverse=True)
        for layer, alpha in enumerate(alphas, 1):
            means = scatter(alpha[:, 0], group, reduce="mean")
            axes.plot(levels, means, "o-", label=f"layer {layer}")
        axes.set(title=name, xlabel=label, ylabel="mean α", ylim=(-0.05, 1.05))
    row[0].set_xscale("log")
    row[1].legend()


def main(use_edges=True, names=(), root="data"):
    torch.manual_seed(0)
    graphs = {name: load_dataset(name, root) for name in names}
    graphs = graphs or {"homophilic": generated(True), "heterophilic": generated(False)}
    figure, scores = Figure(figsize=(9, 3.5 * len(graphs)), layout="constrained"), []
    rows = figure.subplots(len(graphs), 2, squeeze=False)
    for row, (name, data) in zip(rows, graphs.items(), strict=True):
        data.edge_index = to_undirected(data.edge_index)[:, : None if use_edges else 0]
        score, alphas = learn(data)
        draw(row, f"{name}: test accuracy {score:.2f}", data, alphas)
        scores.append(score)
    figure.savefig("alpha.png")
    return scores[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="DATASET")
    parser.add_argument("--root", default="data")
    main(**vars(parser.parse_args()))
    print("wrote alpha.png")
