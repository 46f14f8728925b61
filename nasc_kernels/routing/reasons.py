"""Why a call left the kernels: a kind with its details. Words are made of it only for people."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from nasc_kernels.runtime.records import is_recording, record_fallback

if TYPE_CHECKING:
    from enum import Enum
else:

    class Enum:
        """As `enum.Enum`, whose members the compiler of torch 2.7 cannot call."""

        def __init_subclass__(cls) -> None:
            for name in filter(str.isupper, list(vars(cls))):
                member = cls()
                member.name, member.value = name, vars(cls)[name]
                setattr(cls, name, member)

        def __repr__(self) -> str:
            return f"{type(self).__name__}.{self.name}"


class Why(Enum):
    """The kinds of reason. A value is the words, and a call fills its slots: `Why.AGGR("max")`."""

    # The surroundings.
    PORTABLE = "{}"  # The tracer, or the name that torch lacks, in the words that the ops record.
    NO_BACKEND = "{}"  # The device, the dtype or the fault, in the back end's words.
    TRANSFORM = "under a torch.func transform or forward-mode AD"
    CUDA_GRAPH = "edge_type cannot be read while a CUDA graph is captured"
    EXPORT = "under torch.export"
    META = "there are no kernels for {} on meta"
    TOO_SMALL = "the call is too small to gain"

    # The layer.
    EXPLAIN = "explain is on"
    DECOMPOSED = "decomposed_layers is {}"
    MESSAGE_HOOKS = "it has {}"
    HOOKS = "{} has hooks"
    OVERRIDDEN = "{} is overridden"
    AGGR = "aggr is {}"
    NODE_DIM = "node_dim is {}"
    HEARD = "a wrapper reads its aggregate"
    WRAPPED_GATE = "lin_gate is wrapped or has hooks"
    PARAMETRIZED = "it is parametrized"
    TENSOR_ALPHA = "alpha is a tensor"

    # The arguments.
    DIMENSIONS = "x has {} dimensions"
    DTYPE = "{} has the dtype {}"
    NO_CHANNELS = "there are no channels"
    BROADCAST = "{} is broadcast"
    COMPLEX_WEIGHT = "edge_weight is complex"
    EDGE_TYPE = "edge_type is no vector with an integer for each edge"
    UNFIT_WEIGHT = "the shape, dtype or layout of x does not fit the weight"
    EDGE_ATTR_LAYOUT = "edge_attr is no dense matrix"
    REVERSED_BIPARTITE = "flow='target_to_source' between node sets of different sizes"
    OTHER_SIZE = "size differs from the EdgeIndex's own"
    ADJACENCY_FORM = "{}"  # In the words with which the ops refuse it.
    UNFUSED_ADJACENCY = "adj_t with `fuse` off"
    ADJACENCY_WITH_EDGE_VALUES = "adj_t with edge_attr or returned attention"
    RETURNS_ANYWAY = "return_attention_weights=False, for which PyG 2.7 returns them"

    # The call of `propagate`.
    ADJACENCY = "the edges are an adj_t"
    EDGES = "edge_index is no plain [2, edges] tensor of integers"
    BAD_INDEX = "an index is out of range"
    FEW_EDGES = "there are fewer than two edges"
    REVERSED_PAIR = "flow='target_to_source' on a pair of features"
    POSITIONAL = "arguments are given by position"
    VARIABLE_ARGUMENTS = "{} takes variable arguments"
    UNFIT_ARGUMENT = "{} is missing, or does not fit the nodes"
    NOTHING_GATHERED = "no floating-point features are gathered for the edges"
    COMPILING = "under torch.compile, only sums and extremes of weighted rows are fused"

    # An edge program.
    GLOBAL_HOOKS = "there are global module hooks"
    FEW_COLUMNS = "the features on the edges are too few or too narrow to gain"
    NO_RULE = "{} is not known to treat each edge alone"
    SCATTER = (
        "this call of {} is no plain index_add, scatter_add, or scatter_reduce into zeros, "
        "by one index for each edge"
    )
    NO_KERNEL = "no kernel takes {}; recompute=True would save memory"
    OVER_ALL_EDGES = "{} needs all the edges at once; recompute=True would save memory"
    IN_PLACE = "{} changes an edge value that is shared, or has been computed"
    SEEN = "{} must see the real edge values"
    KEPT = "the module keeps or returns an edge value"
    COMPARED = "the aggregation compares messages, which a kernel would round otherwise"

    def __call__(self, *details: object) -> Reason:
        return Reason(self, details)


class Reason(NamedTuple):
    kind: Why
    details: tuple[object, ...]

    def __str__(self) -> str:
        return _words(self)


def record(module: object, reason: Reason) -> None:
    """Tell any open `record_calls` that this module's call fell back."""
    if is_recording():
        record_fallback(f"{module.__class__.__name__}: {_words(reason)}")


def _words(reason: Reason) -> str:
    return reason.kind.value.format(*reason.details)
