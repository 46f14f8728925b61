"""The messages' activations and their derivatives, each accurate where it is small.

The series and fits are those of csrc/vector/activations.h.
"""

import triton
import triton.language as tl


@triton.jit
def exp_of_minus_abs(z: tl.tensor) -> tl.tensor:
    """A GPU's quick exponential loses a digit for each of its argument's, so it gets only a
    remainder.
    """
    x = tl.where(tl.abs(z) > 200.0, -200.0, -tl.abs(z))
    n = tl.floor(x * 1.44269504 + 0.5)
    return tl.exp2(n) * tl.exp(x - n * 0.693359375 + n * 2.12194440e-4)


@triton.jit
def _inverse(x: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full(x.shape, 1.0, tl.float32), x)


@triton.jit
def _sigmoids(z: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """sigmoid(z), sigmoid(-z) and the lesser of them."""
    small = exp_of_minus_abs(z)
    high = _inverse(1.0 + small)
    low = small * high
    return tl.where(z < 0, low, high), tl.where(z < 0, high, low), low


@triton.jit
def _tanh(z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    up, down, low = _sigmoids(z + z)
    s = z * z  # Near 0 the sigmoids would cancel.
    series = -0.0537245666 + s * (0.020588653 - s * 0.0056474593)
    series = z + z * s * (-0.333332753 + s * (0.133312635 + s * series))
    act = tl.where(s < 0.4, series, tl.where(z < 0, 2.0 * up - 1.0, 1.0 - 2.0 * down))
    return act, tl.where(s < 0.4, 1.0 - act * act, 4.0 * low * (1.0 - low))


@triton.jit
def _gelu(z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    s, t = z * z, _inverse(1.0 + 0.35 * tl.abs(z))
    bell = exp_of_minus_abs(0.5 * s)
    near = 1.15434688e-4 + s * (-9.44465626e-6 + s * (6.65969352e-7 - s * 4.12266741e-8))
    near = 0.398942280 + s * (-6.64903801e-2 + s * (9.97355701e-3 + s * (s * near - 1.18732822e-3)))
    far = 0.163135499 + t * (-0.259327978 + t * (0.145783439 - t * 0.0295296554))
    far = 0.119586177 + t * (0.106547907 + t * (t * far - 0.0257086046))
    tail = (0.139619738 + t * (0.139893457 + t * far)) * t * bell
    share = tl.where(s < 1.0, 0.5 + z * near, tl.where(z < 0, tail, 1.0 - tail))
    return z * share, share + z * (bell * 0.398942280)


@triton.jit
def _gelu_tanh(z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    up, _, low = _sigmoids(z * (1.59576912 + 0.0713548163 * (z * z)))
    flat = z * (low * (1.0 - low))  # It is 0 before z * z overflows.
    return z * up, up + flat * 1.59576912 + flat * z * (z * 0.214064449)


@triton.jit
def _elu(z: tl.tensor, alpha: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    power = exp_of_minus_abs(z)
    series = 1.0 / 720 + z * (1.0 / 5040 + z * (1.0 / 40320 + z * (1.0 / 362880)))
    series = z + z * z * (0.5 + z * (1.0 / 6 + z * (1.0 / 24 + z * (1.0 / 120 + z * series))))
    below = tl.where(z > -0.7, series, power - 1.0) * alpha
    return tl.where(z > 0, z, below), tl.where(z > 0, 1.0, power * alpha)


@triton.jit
def _softplus(z: tl.tensor, beta: tl.tensor, threshold: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    y = z * beta
    small = exp_of_minus_abs(y)
    s, high = tl.div_rn(small, 2.0 + small), _inverse(1.0 + small)
    q = s * s
    series = 2.0 / 9 + q * (2.0 / 11 + q * (2.0 / 13 + q * (2.0 / 15)))
    log = small + s * (q * (2.0 / 3 + q * (2.0 / 5 + q * (2.0 / 7 + q * series))) - small)
    act = tl.where(y > 0, z, 0.0) + tl.div_rn(log, tl.full(z.shape, 0.0, tl.float32) + beta)
    derivative = tl.where(y < 0, small * high, high)
    return tl.where(y > threshold, z, act), tl.where(y > threshold, 1.0, derivative)


@triton.jit
def activate(
    z: tl.tensor, slope: tl.tensor, threshold: tl.tensor, ACT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The activation and its derivative."""
    act, derivative = z, tl.full(z.shape, 1.0, tl.float32)
    if ACT == "relu":
        act, derivative = tl.where(z <= 0, 0.0, z), tl.where(z <= 0, 0.0, derivative)
    elif ACT == "leaky_relu":
        derivative = tl.where(z > 0, derivative, slope)
        act = z * derivative
    elif ACT == "square":
        act, derivative = z * z, z + z
    elif ACT == "sigmoid":
        act, down, low = _sigmoids(z)
        derivative = low * (1.0 - low)
    elif ACT == "silu":
        up, down, low = _sigmoids(z)
        act, derivative = z * up, up * (1.0 + z * down)
    elif ACT == "tanh":
        act, derivative = _tanh(z)
    elif ACT == "gelu":
        act, derivative = _gelu(z)
    elif ACT == "gelu_tanh":
        act, derivative = _gelu_tanh(z)
    elif ACT == "elu":
        act, derivative = _elu(z, slope)
    elif ACT == "softplus":
        act, derivative = _softplus(z, slope, threshold)
    return act, derivative


@triton.jit
def through_activation(grad: tl.tensor, derivative: tl.tensor, ACT: tl.constexpr) -> tl.tensor:
    if ACT == "relu":  # It stops even an infinite gradient.
        grad = tl.where(derivative != 0, grad, 0.0)
    elif ACT != "identity":
        grad *= derivative
    return grad
