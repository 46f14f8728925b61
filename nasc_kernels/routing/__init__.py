"""Which route a layer's call takes, and why: the kernels of a twin, an edge program, or PyG's."""
