"""Only the name by which pickles of fused layers open."""
