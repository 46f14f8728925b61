"""Edges, from the user's formats to the sorted forms that kernels read."""

from nasc_kernels.graph.graph import Graph

Graph.__module__ = __name__  # The name that pickles give it.

__all__ = ["Graph"]
