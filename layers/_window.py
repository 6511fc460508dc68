"""The geometry of a sliding window, shared by convolution and pooling."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from . import _inputs

Sizes = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]
Pairs = tuple[tuple[int, int], ...]

NAMED_PADDINGS = ("valid", "same", "same_upper", "causal")


class Window(NamedTuple):
    """Each field has an entry for each spatial axis. Inside kernels, negative padding crops."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: Pairs

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    @property
    def span(self) -> tuple[int, ...]:
        return tuple(dilation * (size - 1) + 1 for size, dilation in zip(self.size, self.dilation))

    def output(self, sizes: Sequence[int]) -> tuple[int, ...]:
        """The output's spatial sizes, given the input's."""
        axes = zip(sizes, self.padding, self.span, self.stride)
        return tuple((size + low + high - span) // stride + 1 for size, (low, high), span, stride in axes)

    def options(self) -> dict[str, Any]:
        """The keywords with which a layer function slides this window."""
        return {"stride": self.stride, "dilation": self.dilation, "padding": self.padding}

    def transposed(self, sizes: Sequence[int]) -> "Window":
        """For stride 1: the window that leads from the output back to an input of `sizes`, with its taps reversed."""
        axes = zip(self.span, self.padding, sizes, self.output(sizes))
        return self._replace(padding=tuple((span - 1 - low, n - out + low) for span, (low, _), n, out in axes))

    def part(self, axes: slice) -> "Window":
        """A window of lower rank."""
        return Window(self.size[axes], self.stride[axes], self.dilation[axes], self.padding[axes])

    def with_last(self, size: int, stride: int, padding: tuple[int, int]) -> "Window":
        """This window with another, undilated, last axis."""
        rest = self.part(slice(-1))
        return Window((*rest.size, size), (*rest.stride, stride), (*rest.dilation, 1), (*rest.padding, padding))

    def trimmed(self, sizes: Sequence[int]) -> tuple["Window", tuple[slice, ...]]:
        """This window without the outer taps that see nothing but padding, and which taps are left."""
        taps, padding = [], []
        for size, out, count, stride, dilation, (low, high) in zip(sizes, self.output(sizes), *self):
            first = min(max(-((out - 1) * stride - low) // dilation, 0), count - 1)
            last = max(min((size - 1 + low) // dilation, count - 1), first)
            taps.append(slice(first, last + 1))
            padding.append((low - first * dilation, high - (count - 1 - last) * dilation))
        return self._replace(size=tuple(kept.stop - kept.start for kept in taps), padding=tuple(padding)), tuple(taps)

    def only(self, axes: Sequence[int]) -> "Window":
        """This window along `axes`, and a single tap along the others."""
        neutral: tuple[Any, ...] = (1, 1, 1, (0, 0))
        fields: list[Any] = [
            tuple(value if axis in axes else other for axis, value in enumerate(field))
            for field, other in zip(self, neutral)
        ]
        return Window(*fields)


def spatial_rank(layer: str, shape: Sequence[int]) -> int:
    if not 3 <= len(shape) <= 5:
        raise ValueError(f"{layer}: x has shape {tuple(shape)}, but needs (N, 1 to 3 spatial axes, C)")
    return len(shape) - 2


def for_each_axis(layer: str, what: str, value: Any, rank: int) -> Sequence[Any]:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(value, tuple | list):
        return (value,) * rank
    if len(value) != rank:
        raise ValueError(f"{layer}: {what} is {value}, but needs one entry for each of x's {rank} spatial axes")
    return value


def per_axis(layer: str, what: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    """An int for each spatial axis, from one int or a sequence."""
    return tuple(_inputs.whole(layer, what, entry, least) for entry in for_each_axis(layer, what, value, rank))


def resolve(layer: str, sizes: Sequence[int], size: Sizes, stride: Sizes, dilation: Sizes, padding: Padding) -> Window:
    """The window that a user's options describe, on an input of spatial `sizes`."""
    rank = len(sizes)
    window = Window(
        per_axis(layer, "window", size, rank),
        per_axis(layer, "stride", stride, rank),
        per_axis(layer, "dilation", dilation, rank),
        (),
    )
    if isinstance(padding, str):
        axes = zip(sizes, window.span, window.stride)
        return window._replace(padding=tuple(_named_padding(layer, padding, *axis) for axis in axes))
    pairs = []
    for entry in for_each_axis(layer, "padding", padding, rank):
        if isinstance(entry, tuple | list) and len(entry) != 2:
            raise ValueError(f"{layer}: padding holds {entry}, but needs an int or a (low, high) pair an axis")
        low, high = per_axis(layer, "padding", entry, 2, least=0)
        pairs.append((low, high))
    return window._replace(padding=tuple(pairs))


def _named_padding(layer: str, name: str, size: int, span: int, stride: int) -> tuple[int, int]:
    if name == "SAME":
        raise ValueError(
            f"{layer}: padding 'SAME' is ambiguous: write 'same' for PyTorch's rule, which ignores the stride, "
            "or 'same_upper' for XLA's and TensorFlow's"
        )
    _inputs.one_of(layer, "padding", name, NAMED_PADDINGS)
    if name == "causal":
        return span - 1, 0
    total = max(span - 1 - (size - 1) % stride, 0) if name == "same_upper" else (span - 1) * (name == "same")
    return total // 2, total - total // 2


def with_ceil_mode(window: Window, sizes: Sequence[int]) -> Window:
    """Pads for a last, partial window, unless that would start in the padding."""
    pairs = []
    for size, (low, high), span, stride in zip(sizes, window.padding, window.span, window.stride):
        overhang = -(size + low + high - span) % stride
        starts_inside = high + overhang < span
        pairs.append((low, high + overhang * starts_inside))
    return window._replace(padding=tuple(pairs))


def check_fits(layer: str, window: Window, sizes: Sequence[int]) -> None:
    if any(isinstance(size, int) and size < 1 for size in window.output(sizes)):
        raise ValueError(
            f"{layer}: the window spans {window.span}, which is larger than the input's {tuple(sizes)} "
            f"with padding {window.padding}"
        )


def resolve_transposed(
    layer: str, sizes: Sequence[int], size: Sizes, stride: Sizes, dilation: Sizes, padding: Padding, extra: Sizes
) -> tuple[Window, tuple[int, ...]]:
    """The window of a transposed convolution on an input of spatial `sizes`, and the output that it slides over."""
    strides = per_axis(layer, "stride", stride, len(sizes))
    extras = per_axis(layer, "output_padding", extra, len(sizes), least=0)
    window = resolve(layer, [n * step for n, step in zip(sizes, strides)], size, stride, dilation, padding)
    if any(more >= max(step, gap) for more, step, gap in zip(extras, strides, window.dilation)):
        raise ValueError(f"{layer}: output_padding is {extra}, but must be smaller than the stride or the dilation")
    cuts = window.padding
    if isinstance(padding, str) and padding == "causal":
        cuts = tuple((0, span - step) for span, step in zip(window.span, strides))
    cuts = tuple((low, high - more) for (low, high), more in zip(cuts, extras))
    output = tuple((n - 1) * step + span - sum(cut) for n, step, span, cut in zip(sizes, strides, window.span, cuts))
    if any(isinstance(n, int) and n < 1 for n in output):
        raise ValueError(f"{layer}: padding {padding} leaves an output of size {output}")
    return window._replace(padding=cuts), output
