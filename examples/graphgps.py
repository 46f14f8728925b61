"""GraphGPS+NASC: PyG's GPSConv with a NASCConv as its local layer, classifying whole graphs."""

import torch
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GPSConv, global_mean_pool

from nasc_kernels.nn import NASCConv


def ring(label, size=12):
    """Half of the nodes have each colour. The class is whether the colours alternate."""
    nodes = torch.arange(size)
    colours = nodes % 2 if label else nodes // (size // 2)
    x = torch.eye(2)[colours] + 0.1 * torch.randn(size, 2)
    edges = torch.stack([nodes, nodes.roll(1)])
    return Data(x=x, edge_index=torch.cat([edges, edges.flip(0)], dim=1), y=torch.tensor([label]))


class GPS(torch.nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.lin_in, self.lin_out = torch.nn.Linear(2, width), torch.nn.Linear(width, 2)
        self.convs = torch.nn.ModuleList(GPSConv(width, NASCConv(width), heads=2) for _ in range(2))

    def forward(self, graphs):
        x = self.lin_in(graphs.x)
        for conv in self.convs:
            x = conv(x, graphs.edge_index, graphs.batch)
        return self.lin_out(global_mean_pool(x, graphs.batch))


def main(use_edges=True):
    torch.manual_seed(0)
    graphs = [ring(index % 2) for index in range(256)]
    if not use_edges:
        for graph in graphs:
            graph.edge_index = graph.edge_index[:, :0]

    model = GPS()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    for _ in range(6):
        for batch in DataLoader(graphs[:128], batch_size=16, shuffle=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch), batch.y).backward()
            optimizer.step()

    (test,) = DataLoader(graphs[128:], batch_size=128)
    with torch.no_grad():
        return (model.eval()(test).argmax(1) == test.y).float().mean().item()


if __name__ == "__main__":
    print(f"test accuracy {main():.3f}; without the edges {main(use_edges=False):.3f}")
