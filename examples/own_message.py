"""`fuse` on a message-passing layer of your own: gated attention, written as for plain PyG."""

import torch
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import softmax

import nasc_kernels as nk
from nasc_kernels.train import load_dataset


class GatedAttention(MessagePassing):
    def __init__(self, width):
        super().__init__(aggr="sum")
        self.key, self.value = torch.nn.Linear(width, width), torch.nn.Linear(width, width)
        self.gate = torch.nn.Linear(2 * width, width)

    def forward(self, x, edge_index):
        return x + self.propagate(edge_index, x=x)

    def message(self, x_i, x_j, index, size_i):
        score = (x_i * self.key(x_j)).sum(-1, keepdim=True) / x_i.size(-1)
        gate = self.gate(torch.cat([x_i, x_j], dim=-1)).sigmoid()
        return softmax(score, index, num_nodes=size_i) * gate * self.value(x_j)


def main(use_edges=True):
    torch.manual_seed(0)
    data = load_dataset("generated")
    edge_index = data.edge_index
    if not use_edges:
        edge_index = torch.arange(data.num_nodes).expand(2, -1)
    train, test = data.train_mask[:, 0], data.test_mask[:, 0]
    lin_in, lin_out = torch.nn.Linear(data.num_features, 96), torch.nn.Linear(96, 4)
    first, second = GatedAttention(96), GatedAttention(96)
    model = nk.fuse(torch.nn.ModuleList([lin_in, first, second, lin_out]))  # The only change.

    def logits():
        return lin_out(second(first(lin_in(data.x), edge_index), edge_index))

    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    for _ in range(30):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits()[train], data.y[train]).backward()
        optimizer.step()
    return (logits().argmax(1) == data.y)[test].float().mean().item()


if __name__ == "__main__":
    print(f"test accuracy {main():.3f}; without the edges {main(use_edges=False):.3f}")
