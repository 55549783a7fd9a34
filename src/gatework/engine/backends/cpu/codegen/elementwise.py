"""The element-wise operations that a cell may use, by their ATen names, as vector code.

A boolean is a vector of ones and zeros; LLVM optimizes the conversions out.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from .values import Mask, Vector

# Adding this rounds a small float to an integer n, and leaves n + 127 in the lowest bits.
_ROUNDING_BIAS = 1.5 * 2**23 + 127
# ln 2 in two parts; the first has few enough bits that multiples of it are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# (expm1(r) - r) / r², interpolated at the Chebyshev points of |r| <= ln 2 / 2; highest power first.
_EXPM1_TERMS = (0.00139261761, 0.00836317307, 0.0416665547, 0.16666577, 0.5)
# Minimax fits of (2**r - 1) / r on |r| <= 1/2, to a relative error of 1e-7 in 2**r, and of 1e-8 in 2**r - 1.
_EXP2_TERMS = (0.00132647239, 0.00967151287, 0.0555073375, 0.240222421, 0.693146978)
_EXP2M1_TERMS = (0.000154035082, 0.00133907355, 0.00961823751, 0.0555035743, 0.240226498, 0.693147188)
# log(erfc(z) / t) + z², in 2 t - 1 where t = 2 / (2 + z), interpolated at the Chebyshev points.
_ERFC_TERMS = (
    *(4.65786247e-06, 0.000332440702, -0.000219426882, -0.00204580603, 0.00178649683, 0.0087016009),
    *(-0.0098772444, -0.0468742683, 0.0473435276, 0.67264217, -0.671794084),
)
# The Taylor series of sin(r) / r in r², for |r| <= pi / 2.
_SINE_TERMS = tuple((-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(7)))


def _evaluate_polynomial(x: Vector, terms: tuple[float, ...]) -> Vector:
    total = x.full_like(terms[0])
    for term in terms[1:]:
        total = total.fma(x, term)
    return total


def _reduce_exp_range(x: Vector) -> tuple[Vector, Vector]:
    """Return (rounded, p) with exp(x) = 2**n * (1 + p), where `rounded` is n + _ROUNDING_BIAS."""
    rounded = x.fma(1 / math.log(2), _ROUNDING_BIAS)
    n = rounded - _ROUNDING_BIAS
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    return rounded, _evaluate_polynomial(r, _EXPM1_TERMS).fma(r * r, r)


def _to_power_of_two(rounded: Vector) -> Vector:
    return rounded.apply_bitwise("shl", 23)


def _reduce_exp2_range(x: Vector, factor: float) -> tuple[Vector, Vector]:
    """Return (2**n, r) with exp(factor x) = 2**(n + r). The relative error grows by 1.4e-8 |factor x|."""
    rounded = x.fma(factor / math.log(2), _ROUNDING_BIAS)
    return _to_power_of_two(rounded), x.fma(factor / math.log(2), _ROUNDING_BIAS - rounded)


def exp(x: Vector) -> Vector:
    rounded, p = _reduce_exp_range(x.clamp_max(89).clamp_min(-104))
    # Two factors of half the exponent can overflow and underflow, which a single factor cannot.
    half = (rounded - _ROUNDING_BIAS).fma(0.5, _ROUNDING_BIAS)
    return (p + 1) * _to_power_of_two(half) * _to_power_of_two(rounded - half + _ROUNDING_BIAS)


def expm1(x: Vector) -> Vector:
    rounded, p = _reduce_exp_range(x.clamp_min(-20))
    scale = _to_power_of_two(rounded)
    return (x > 20).select(exp(x), scale.fma(p, scale - 1))


def sigmoid(x: Vector) -> Vector:
    scale, r = _reduce_exp2_range(x.clamp_max(87).clamp_min(-88), -1)
    return 1 / scale.fma(_evaluate_polynomial(r, (*_EXP2_TERMS, 1)), 1)


def tanh(x: Vector) -> Vector:
    # expm1 keeps the relative error small near zero.
    scale, r = _reduce_exp2_range(x.clamp_max(10).clamp_min(-10), 2)
    e = (scale * r).fma(_evaluate_polynomial(r, _EXP2M1_TERMS), scale - 1)
    return e / (e + 2)


def log(x: Vector) -> Vector:
    # x = 2**n * m, with m between the roots of 1/2 and 2; log m = 2 atanh((m - 1) / (m + 1)).
    one, root_half, two_to_23 = 0x3F800000, 0x3F3504F3, 0x4B000000
    shifted = x.apply_bitwise("add", one - root_half)
    n = shifted.apply_bitwise("lshr", 23).apply_bitwise("or_", two_to_23) - (2**23 + 127)
    m = shifted.apply_bitwise("and_", 2**23 - 1).apply_bitwise("add", root_half)
    s = (m - 1) / (m + 1)
    value = n.fma(math.log(2), s * _evaluate_polynomial(s * s, (2 / 9, 2 / 7, 2 / 5, 2 / 3, 2)))
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(value, special)


def log1p(x: Vector) -> Vector:
    rounded = x + 1
    return (rounded.equals(1) | x.equals(math.inf)).select(x, log(rounded) * (x / (rounded - 1)))


def erfc(x: Vector) -> Vector:
    t = 2 / (abs(x) + 2)
    value = t * exp(_evaluate_polynomial(t + t - 1, _ERFC_TERMS) - x * x)
    return (x < 0).select(2 - value, value)


def _compute_sine(x: Vector, phase: float) -> Vector:
    """sin(x + 2 pi phase). The range is reduced in float64, which is accurate up to about 1e9."""
    turns = x.wrap(x.builder.fpext(x.raw, ir.VectorType(ir.DoubleType(), x.lanes))) * (1 / math.tau) + phase
    turns -= turns + 1.5 * 2**52 - 1.5 * 2**52
    turns = (turns > 0.25).select(0.5 - turns, (turns < -0.25).select(-0.5 - turns, turns))
    r = x.wrap(x.builder.fptrunc((turns.clamp_max(0.25).clamp_min(-0.25) * math.tau).raw, x.raw.type))
    return r * _evaluate_polynomial(r * r, _SINE_TERMS)


def _maximum(x: Vector, y: Vector) -> Vector:
    return y.equals(y).select(x.clamp_min(y), y)


def _minimum(x: Vector, y: Vector) -> Vector:
    return y.equals(y).select(x.clamp_max(y), y)


def _clamp(x: Vector, low: Vector | None, high: Vector | None) -> Vector:
    x = x if low is None else _maximum(x, low)
    return x if high is None else _minimum(x, high)


def _integer_power(x: Vector, exponent: int) -> Vector:
    if exponent < 0:
        return 1 / _integer_power(x, -exponent)
    return math.prod([x] * exponent, start=x.full_like(1))


def _make_predicate(condition: Callable[..., Mask]) -> Callable[..., Vector]:
    return lambda x, *others: condition(x, *others).select(x.full_like(1), 0)


def _sign(x: Vector) -> Vector:
    return (x > 0).select(1, (x < 0).select(x.full_like(-1), 0))


def _silu_backward(d: Vector, x: Vector) -> Vector:
    s = sigmoid(x)
    return d * s * (1 + x * (1 - s))


# One entry for each of `ir.ops.OPERATION_NAMES`.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, alpha: x + alpha * y,
    "sub": lambda x, y, alpha: x - alpha * y,
    "rsub": lambda x, y, alpha: y - alpha * x,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
    "sgn": _sign,
    "sign": _sign,
    "reciprocal": lambda x: 1 / x,
    "sqrt": lambda x: x.apply("sqrt"),
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "pow": _integer_power,
    "lerp": lambda x, y, weight: x + weight * (y - x),
    "addcmul": lambda x, y, z, value: x + value * y * z,
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    "sin": lambda x: _compute_sine(x, 0),
    "cos": lambda x: _compute_sine(x, 0.25),
    "erfc": erfc,
    "sigmoid": sigmoid,
    "sigmoid_backward": lambda d, y: d * (y - y * y),
    "tanh": tanh,
    "tanh_backward": lambda d, y: d * (1 - y * y),
    "relu": lambda x: x.clamp_min(0),
    "threshold_backward": lambda d, x, threshold: (x <= threshold).select(0, d),
    "leaky_relu": lambda x, slope: (x > 0).select(x, x * slope),
    "leaky_relu_backward": lambda d, x, slope, _: (x > 0).select(d, d * slope),
    "hardtanh": _clamp,
    "hardtanh_backward": lambda d, x, low, high: ((x <= low) | (x >= high)).select(0, d),
    "hardsigmoid": lambda x: (x + 3).clamp_min(0).clamp_max(6) / 6,
    "hardsigmoid_backward": lambda d, x: (abs(x) < 3).select(d / 6, 0),
    "silu": lambda x: x * sigmoid(x),
    "silu_backward": _silu_backward,
    "softplus": lambda x, beta, limit: (x * beta > limit).select(x, log1p(exp(x * beta)) / beta),
    "softplus_backward": lambda d, x, beta, limit: (x * beta > limit).select(d, d * sigmoid(x * beta)),
    "log_sigmoid_forward": lambda x: x.clamp_max(0) - log1p(exp(-abs(x))),
    "log_sigmoid_backward": lambda d, x, _: d * sigmoid(-x),
    "maximum": _maximum,
    "minimum": _minimum,
    "clamp": _clamp,
    "clamp_min": _maximum,
    "clamp_max": _minimum,
    "where": lambda condition, x, y: condition.equals(0).select(y, x),
    "masked_fill": lambda x, condition, value: condition.equals(0).select(x, value),
    "gt": _make_predicate(operator.gt),
    "ge": _make_predicate(operator.ge),
    "lt": _make_predicate(operator.lt),
    "le": _make_predicate(operator.le),
    "eq": _make_predicate(lambda x, y: x.equals(y)),
    "ne": _make_predicate(lambda x, y: ~x.equals(y)),
    "logical_and": _make_predicate(lambda x, y: ~(x.equals(0) | y.equals(0))),
    "logical_or": _make_predicate(lambda x, y: ~(x.equals(0) & y.equals(0))),
    "logical_not": _make_predicate(lambda x: x.equals(0)),
}
