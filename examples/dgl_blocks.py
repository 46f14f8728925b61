"""NASC on the blocks of DGL's neighbour sampler. Needs DGL, with DGLBACKEND=pytorch."""

import dgl
import torch

import nasc_kernels as nk
from nasc_kernels.models import NASC
from nasc_kernels.train import load_dataset


def main(use_edges=True):
    torch.manual_seed(0)
    dgl.seed(0)
    data = load_dataset("generated")
    edge_index = data.edge_index if use_edges else data.edge_index[:, :0]
    graph = dgl.graph(tuple(edge_index), num_nodes=data.num_nodes)
    model = NASC(data.num_features, 32, 2, 4, backbone="sage", dropout=0.5)

    def logits(seeds, fanout):
        sources, _, blocks = dgl.dataloading.NeighborSampler(fanout).sample(graph, seeds)
        return model(data.x[sources], [nk.Graph.from_dgl(block) for block in blocks])

    train, test = data.train_mask[:, 0].nonzero()[:, 0], data.test_mask[:, 0].nonzero()[:, 0]
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(8):
        for seeds in train[torch.randperm(train.numel())].split(128):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits(seeds, [5, 5]), data.y[seeds]).backward()
            optimizer.step()

    model.eval()
    return (logits(test, [-1, -1]).argmax(1) == data.y[test]).float().mean().item()


if __name__ == "__main__":
    print(f"test accuracy {main():.3f}; without the edges {main(use_edges=False):.3f}")
