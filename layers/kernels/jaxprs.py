"""What every reader of jaxprs needs to know of JAX's versions."""

from typing import Any

from jax.extend import core

CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}
"""The primitives whose results are those of one jaxpr on their operands, and the parameter that holds it."""


def opened(program: Any) -> Any:
    """A jaxpr without its constants. Later versions of JAX make no difference between the two."""
    return next(core.jaxprs_in_params({"": program}))
