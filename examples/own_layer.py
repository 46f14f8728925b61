"""NASC inside a layer of your own: here a GIN-like one, with an MLP as its transform."""

import torch
from torch_geometric.nn import MLP

import nasc_kernels as nk
from nasc_kernels.train import load_dataset


class MLPConv(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mlp = MLP([width, width, width], norm=None, dropout=0.5)
        self.gate = torch.nn.Linear(2 * width, 1, bias=False)

    def forward(self, x, edge_index):
        # One kernel gives the neighbours' mean h and the skip term α x + (1 − α) h.
        h, skip = nk.ops.nasc_propagate(x, edge_index, self.gate.weight, norm="mean")
        return self.mlp(x + h) + skip


def main(use_edges=True):
    torch.manual_seed(0)
    data = load_dataset("generated")
    edge_index = data.edge_index if use_edges else data.edge_index[:, :0]
    train, test = data.train_mask[:, 0], data.test_mask[:, 0]
    lin_in, lin_out = torch.nn.Linear(data.num_features, 32), torch.nn.Linear(32, 4)
    first, second = MLPConv(32), MLPConv(32)
    model = torch.nn.ModuleList([lin_in, first, second, lin_out])

    def logits():
        return lin_out(second(first(lin_in(data.x), edge_index), edge_index))

    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(30):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits()[train], data.y[train]).backward()
        optimizer.step()

    model.eval()
    return (logits().argmax(1) == data.y)[test].float().mean().item()


if __name__ == "__main__":
    print(f"test accuracy {main():.3f}; without the edges {main(use_edges=False):.3f}")
