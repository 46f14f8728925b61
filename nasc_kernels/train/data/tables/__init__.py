"""From a table of nodes and a table of links to a graph with features, labels and splits."""
