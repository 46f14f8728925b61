"""Putting a user's whole model on the kernels, and checking the result."""
