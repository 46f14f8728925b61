"""Each rewrite applies where it should, changes no value or gradient, and applies nowhere else.

To test a new one, write the messages as a user would, and pass them to `applies`.
"""

import torch
from torch.nn import functional as F
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import softmax

import nasc_kernels as nk
from nasc_kernels.edges import rewrites
from python_tests.support import assert_accurate, results

C, NODES = 20, 30


class Messages(MessagePassing):
    def forward(self, edge_index, x, e, weight, bias):
        def lin(rows):
            return F.linear(rows, weight[:, : rows.size(-1)], bias)

        return self.propagate(edge_index, x=x, e=e, lin=lin)

    def message(self, x_i, x_j, e, lin):
        return self.written(x_i, x_j, e, lin)


def applies(name, messages, how="sum", edges=200, layer=Messages):
    """Whether `messages(x_i, x_j, e, lin)` gets this rewrite. Either way it must equal torch's."""
    edge_index = torch.randint(NODES - 1, (2, edges))  # The last node has no edges.
    tensors = [torch.randn(shape) for shape in ((NODES, C), (edges, C), (C, 3 * C), (C,))]

    def run(module):
        module.written = messages
        return results(lambda *t: module(edge_index, *t), tensors, torch.float64)

    with nk.use_backend("cpu"), nk.record_calls() as record:
        found = run(nk.fuse(layer(how, node_dim=0)))
    assert_accurate(found, run(layer(how, node_dim=0)), bound=1e-12)
    (program,) = record.programs
    return name in program.rewrites


def test_each_rewrite_has_a_test():
    names = {function.__name__ for row in rewrites._TABLE.values() for function in row}
    assert {f"test_{name}" for name in names} <= globals().keys()


def test_on_the_nodes():
    assert applies("on_the_nodes", lambda i, j, e, lin: F.gelu(lin(j)) * e)
    assert not applies("on_the_nodes", lambda i, j, e, lin: lin(j) * e, edges=NODES)
    assert not applies("on_the_nodes", lambda i, j, e, lin: lin(j - i).relu())


def test_linear_of_cat():
    name = "linear_of_cat"
    assert applies(name, lambda i, j, e, lin: lin(torch.cat([i, e, j], -1)).relu())
    assert applies(name, lambda i, j, e, lin: lin(torch.cat([i, j - i, i], 1)).relu())
    assert not applies(name, lambda i, j, e, lin: lin(torch.cat([j - i, e], 1)).relu())
    assert not applies(name, lambda i, j, e, lin: lin(torch.cat([i, j], 1)).relu(), edges=NODES)
    assert not applies(name, lambda i, j, e, lin: lin(torch.cat([i[:, None], j[:, None]], 1)).sin())


def test_product_by_type():
    def typed(product, types=4):
        kinds = torch.randint(types - 1, (200,))  # The last has no edges.
        rows = torch.randn(types, C, C, dtype=torch.float64)
        return lambda i, j, e, lin: product(j, torch.index_select(lin(rows), 0, kinds)).flatten(1)

    assert applies("product_by_type", typed(lambda x, w: torch.bmm(x[:, None], w)))
    assert applies("product_by_type", typed(lambda x, w: w @ x.view(-1, C, 1)), "max")
    assert applies("product_by_type", typed(lambda x, w: torch.einsum("eoi,ei->eo", w, x)))
    assert not applies("product_by_type", typed(lambda x, w: x[:, None] @ w, types=20))


def test_stack_of_sums():
    def stacked(*parts):
        return torch.stack(parts, 1)

    assert applies("stack_of_sums", lambda i, j, e, lin: stacked(lin(i) + j, i + lin(j)))
    assert applies("stack_of_sums", lambda i, j, e, lin: stacked(i + j + e, i + j + lin(e)), "max")
    assert not applies("stack_of_sums", lambda i, j, e, lin: stacked(i + j, j + i))
    assert not applies("stack_of_sums", lambda i, j, e, lin: stacked(i + j, i - j))
    assert not applies("stack_of_sums", lambda i, j, e, lin: stacked(i + j, i.add(j, alpha=2)))


def test_sum_of_tables():
    def bonds(*rows, **options):
        kinds = [torch.randint(count, (200,)) for count in rows]

        def messages(i, j, e, lin):
            first, second = lin(torch.eye(sum(rows), C, dtype=e.dtype)).split(rows)
            return (j + torch.add(first[kinds[0]], second[kinds[1]], **options)).relu()

        return messages

    assert applies("sum_of_tables", bonds(3, 4))
    assert not applies("sum_of_tables", bonds(10, 10))
    assert not applies("sum_of_tables", bonds(3, 4, alpha=2))
    assert not applies("sum_of_tables", lambda i, j, e, lin: (i + j).relu())


def test_slice_of_cat():
    def towers(i, j):
        return torch.cat([i.view(-1, 2, C // 2), j.view(-1, 2, C // 2)], -1)

    assert applies("slice_of_cat", lambda i, j, e, lin: lin(towers(i, j)[:, 1]).relu())
    assert not applies("slice_of_cat", lambda i, j, e, lin: towers(i, j)[:, :, 5:].relu())
    assert not applies(
        "slice_of_cat", lambda i, j, e, lin: torch.cat([i[:, None], j[:, None]], 1)[:, 1].sin()
    )


def test_columns_of_product():
    name = "columns_of_product"
    assert applies(name, lambda i, j, e, lin: lin(j - i)[:, 3:9].sin())
    assert applies(name, lambda i, j, e, lin: (lin(e) * j[:, :1])[:, 1::2].sin())
    assert applies(name, lambda i, j, e, lin: (lin(e)[:, None] / 3)[..., 2:].sin())
    assert applies(name, lambda i, j, e, lin: (2 * j / (e * e + 1))[:, :7].sin())
    assert not applies(name, lambda i, j, e, lin: (j * e).sin()[:, 3:9])
    assert not applies(name, lambda i, j, e, lin: j.div(e, rounding_mode="floor")[:, 3:9].sin())
    assert not applies(name, lambda i, j, e, lin: (j * e * torch.arange(C))[:, 3:9])
    assert not applies(name, lambda i, j, e, lin: (j * e).view(-1, 2, C // 2)[:, 1].sin())


def test_one_of_copies():
    def copies(rows):
        return rows[:, None].repeat(1, 3, 1)

    assert applies("one_of_copies", lambda i, j, e, lin: copies(j * e)[:, 2] * i)
    assert not applies("one_of_copies", lambda i, j, e, lin: copies(j * e)[:, 1:].sin())
    assert not applies("one_of_copies", lambda i, j, e, lin: copies(j * e)[:, 2, None].sin())


def test_softmax_by_node():
    class Attends(Messages):
        def message(self, x_i, x_j, e, index, size_i):
            return self.written(x_i, x_j, e, lambda scores: softmax(scores, index, None, size_i))

    def attended(i, j, e, by_node):
        return j * by_node((i * j).sum(1, keepdim=True))

    assert applies("softmax_by_node", attended, layer=Attends)
    assert not applies("softmax_by_node", lambda i, j, e, lin: j * (i * j).softmax(1))


def test_linear_after_sum():
    name = "linear_after_sum"
    assert applies(name, lambda i, j, e, lin: lin((j - i).relu()))
    assert applies(name, lambda i, j, e, lin: lin((j - i).relu()), how="mean")
    assert not applies(name, lambda i, j, e, lin: lin((j - i).relu()), how="max")
    assert not applies(name, lambda i, j, e, lin: lin((j - i).relu()), edges=NODES)
