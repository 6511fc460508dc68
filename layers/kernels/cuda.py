"""What the GPU engines share."""

from typing import Any

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir


def is_available() -> bool:
    return any("cuda" in device.client.platform_version.lower() for device in jax.devices())


def asks_for_full_precision() -> bool:
    """Whether `jax.default_matmul_precision` may want more of a float32 than tensor cores give."""
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return precision not in (None, "default", "high", "bfloat16", "tensorfloat32")


def required(x: Array, message: str) -> Array:
    """`x`, but lowering it for anything except an NVIDIA GPU raises `message`. A trace does not know its platform."""
    return _required.bind(x, message=message)


def _refuse(_: Any, x: Any, *, message: str) -> Any:
    raise ValueError(message)


_required = core.Primitive("fnet_requires_cuda")
_required.def_impl(lambda x, message: jax.jit(required, static_argnums=1)(x, message))
_required.def_abstract_eval(lambda x, message: x)
mlir.register_lowering(_required, _refuse)
mlir.register_lowering(_required, lambda _, x, message: [x], platform="cuda")
ad.primitive_jvps[_required] = lambda xs, tangents, message: (required(xs[0], message), tangents[0])
batching.defvectorized(_required)
