"""Records what a module computes for each edge, while its own Python runs."""
