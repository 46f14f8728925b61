"""The messages' activations and their derivatives."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from nasc_kernels.backends.interface.messages import Activation

_GELU_LINEAR = math.sqrt(8 / math.pi)  # The tanh form is z sigmoid(linear z + cubic z³).
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def activate(z: Tensor, act: Activation) -> Tensor:
    match act.name:
        case "identity":
            return z
        case "square":
            return z * z
        case "leaky_relu" | "elu":
            return getattr(functional, act.name)(z, act.slope)
        case "softplus":
            return functional.softplus(z, act.slope, act.threshold)
        case "gelu_tanh":
            return functional.gelu(z, approximate="tanh")
    return getattr(functional, act.name)(z)


def passes(z: Tensor, act: Activation) -> Tensor:
    """Where the slope is 1. As in torch, that includes NaN for ReLU but not for LeakyReLU."""
    return ~(z <= 0) if act.name == "relu" else z > 0


def by_sign(grad: Tensor, is_passed: Tensor, act: Activation) -> Tensor:
    """ReLU stops even an infinite gradient."""
    return torch.where(is_passed, grad, 0.0 if act.name == "relu" else grad * act.slope)


def through_activation(grad: Tensor, z: Tensor, act: Activation) -> Tensor:
    match act.name:
        case "relu" | "leaky_relu":
            return by_sign(grad, passes(z, act), act)
        case "sigmoid":
            return grad * _sigmoid_slope(z)
        case "tanh":
            value = z.tanh()
            return grad * (1 - value * value)
        case "silu":
            return grad * (z.sigmoid() * (1 + z * (-z).sigmoid()))
        case "gelu":
            bell = (-0.5 * z * z).exp() / math.sqrt(2 * math.pi)
            return grad * (0.5 * (z * -math.sqrt(0.5)).erfc() + z * bell)
        case "gelu_tanh":
            inner = z * (_GELU_LINEAR + _GELU_CUBIC * z * z)
            flat = z * _sigmoid_slope(inner)
            return grad * (inner.sigmoid() + flat * _GELU_LINEAR + flat * z * (3 * _GELU_CUBIC * z))
        case "elu":
            return grad * torch.where(z > 0, 1.0, act.slope * z.exp())
        case "softplus":
            scaled = z * act.slope
            return grad * torch.where(scaled > act.threshold, 1.0, scaled.sigmoid())
        case "square":
            return grad * (2 * z)
    return grad


def _sigmoid_slope(z: Tensor) -> Tensor:
    low = (-z.abs()).sigmoid()
    return low * (1 - low)
