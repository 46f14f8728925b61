"""`nasc-predict`: from a checkpoint and a graph to a table of predictions."""
