"""Link prediction: a NASC encoder, with the dot product of two nodes as their score."""

import torch
from sklearn.metrics import roc_auc_score
from torch_geometric.data import Data
from torch_geometric.transforms import RandomLinkSplit

from nasc_kernels.models import NASC
from nasc_kernels.train import load_dataset


def scores(model, data, pairs):
    z = model(data.x, data.edge_index)
    return (z[pairs[0]] * z[pairs[1]]).sum(1)


def main(use_edges=True):
    torch.manual_seed(0)
    graph = load_dataset("generated")
    graph = Data(x=graph.x, edge_index=graph.edge_index)
    # The links that the loss asks about are hidden from the encoder, as the test links will be.
    split = RandomLinkSplit(num_val=0, num_test=0.1, is_undirected=True, disjoint_train_ratio=0.3)
    train, _, test = split(graph)
    if not use_edges:
        train.edge_index = test.edge_index = torch.empty(2, 0, dtype=torch.long)

    model = NASC(graph.num_features, 32, 3, 8, dropout=0.3, input_dropout=0.2)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=1e-3)
    links = train.edge_label_index[:, train.edge_label == 1]
    labels = torch.tensor([1.0, 0.0]).repeat_interleave(links.size(1))
    for _ in range(120):
        optimizer.zero_grad()
        pairs = torch.cat([links, torch.randint(graph.num_nodes, links.shape)], dim=1)
        logits = scores(model, train, pairs)
        torch.nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
        optimizer.step()

    with torch.no_grad():
        return roc_auc_score(test.edge_label, scores(model.eval(), test, test.edge_label_index))


if __name__ == "__main__":
    print(f"test ROC-AUC {main():.3f}; without the edges {main(use_edges=False):.3f}")
