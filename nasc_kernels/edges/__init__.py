"""Edge programs: expressions with a row for each edge, their rewrites, and the ways to run them.

Nothing here knows of PyG or of modules.
"""
