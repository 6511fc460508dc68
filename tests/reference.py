"""Definitions in NumPy and float64, written as loops, that share nothing with fnet."""

import itertools
import math
from fractions import Fraction

import numpy as np


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def _windows(x, size, stride, dilation, padding, fill):
    """Each tap's index and the slice of the padded input that it sees."""
    x = np.pad(np.asarray(x, np.float64), [(0, 0), *padding, (0, 0)], constant_values=fill)
    output = [(n - d * (k - 1) - 1) // s + 1 for n, k, s, d in zip(x.shape[1:], size, stride, dilation)]
    for tap in itertools.product(*map(range, size)):
        slices = [slice(t * d, t * d + (m - 1) * s + 1, s) for t, d, m, s in zip(tap, dilation, output, stride)]
        yield tap, x[:, *slices]


def conv(x, w, stride, dilation, padding, groups=1):
    total = 0
    for tap, seen in _windows(x, w.shape[:-2], stride, dilation, padding, 0):
        parts = zip(np.split(seen, groups, -1), np.split(w[tap].astype(np.float64), groups, -1))
        total = total + np.concatenate([a @ b for a, b in parts], -1)
    return total


def max_pool(x, size, stride, dilation, padding):
    return np.max([seen for _, seen in _windows(x, size, stride, dilation, padding, -np.inf)], 0)


def avg_pool(x, size, stride, dilation, padding, count_padding=True):
    total, count = (sum(seen for _, seen in _windows(a, size, stride, dilation, padding, 0)) for a in (x, x * 0 + 1))
    return total / (math.prod(size) if count_padding else np.maximum(count, 1))


def standardize(x, axes, eps=1e-5):
    x = np.asarray(x, np.float64)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def recurrent(cell, x, weights, carry=None, cont=None, lengths=None, static=None, reverse=False):
    """One row and one step at a time. Returns y, h and c."""
    w = {name: np.asarray(value, np.float64) for name, value in weights.items()}
    (batch, steps, _), hidden = x.shape, len(w["wh"])
    y, hs, cs = np.zeros((batch, steps, hidden)), np.zeros((batch, hidden)), np.zeros((batch, hidden))
    if carry is not None:
        hs[:], cs[:] = carry if cell == "lstm" else (carry, 0)
    for row in range(batch):
        h, c, length = hs[row], cs[row], steps if lengths is None else lengths[row]
        for t in reversed(range(length)) if reverse else range(length):
            if cont is not None and t + reverse < length and not cont[row, t + reverse]:
                h, c = np.zeros(hidden), np.zeros(hidden)
            from_x = x[row, t] @ w["wx"] + w["b"] + (0 if static is None else static[row] @ w["ws"])
            from_h = h @ w["wh"] + w.get("bh", 0)
            if cell == "lstm":
                i, f, g, o = np.split(from_x + from_h, 4)
                c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
                h = sigmoid(o) * np.tanh(c)
            elif cell == "gru":
                r, z, _ = np.split(sigmoid(from_x + from_h), 3)
                h = z * h + (1 - z) * np.tanh(from_x[-hidden:] + r * from_h[-hidden:])
            else:
                h = np.tanh(from_x + from_h)
            y[row, t] = h
        hs[row], cs[row] = h, c
    return y, hs, cs


def _keys_cubic(t, a):
    return (a + 2) * t**3 - (a + 3) * t**2 + 1 if t <= 1 else a * (t**3 - 5 * t**2 + 8 * t - 4) if t < 2 else 0


def resize_axis(x, axis, m, method, sampling, antialias=False, border="replicate", fill=0):
    x = np.moveaxis(np.asarray(x, np.float64), axis, 0)
    n, half, rows = len(x), Fraction(1, 2), []
    ratio = Fraction(n - 1, max(m - 1, 1)) if sampling == "corners" else Fraction(n, m)
    for i in range(m):
        position = (i + half) * ratio - half if sampling == "center" else i * ratio
        if method == "area":
            rows.append(x[i * n // m : math.ceil(Fraction((i + 1) * n, m))].mean(0))
        elif method == "nearest":
            rows.append(x[min(math.floor(position + half * (sampling != "top_left")), n - 1)])
        else:
            stretch, total, weights = max(ratio, 1) if antialias else 1, 0, 0
            for j in range(math.floor(position - 2 * stretch), math.ceil(position + 2 * stretch) + 1):
                t, inside = float(abs(j - position) / stretch), 0 <= j < n
                weight = max(1 - t, 0) if method == "linear" else _keys_cubic(t, -0.5 if antialias else -0.75)
                if inside or border == "constant" or not antialias:
                    value = x[min(max(j, 0), n - 1)] if inside or border == "replicate" else fill
                    total, weights = total + weight * value, weights + weight
            rows.append(total / weights)
    return np.moveaxis(np.array(rows), 0, axis)


def resize(x, size, *args, **options):
    for axis, m in enumerate(size, 1):
        x = resize_axis(x, axis, m, *args, **options)
    return x
