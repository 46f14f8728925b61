"""Fused kernels behind PyTorch Geometric layers."""
