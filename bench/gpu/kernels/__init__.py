"""Calls of single Triton kernels and their check, for the sweep and the tests."""
