"""The one way in which a layer gets a tuned forward pass and a hand-written gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from . import sharding
from .linear_map import Arrays, LinearMap, pick, substitute


class Definition(str):
    """A kernel's `plain(rows, weights)`, left in the jaxpr as a name, for tools that read a model's graph."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __new__(cls, *_: Any) -> "Definition":
        return super().__new__(cls, "fnet_kernel")

    def __init__(self, plain: Callable[[Any, Any], Any], rows: Any, weights: Any) -> None:
        inputs, self._structure = jax.tree.flatten((rows, weights))
        self._plain, self._types = plain, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
        self.shapes = [x.shape for x in inputs]

    def mark(self, outputs: Any) -> Any:
        """The outputs, through an equation that holds this definition and compiles to nothing."""
        return checkpoint_name(outputs, self)

    @cached_property
    def program(self) -> Any:
        return jax.make_jaxpr(lambda *inputs: self._plain(*jax.tree.unflatten(self._structure, inputs)))(*self._types)


@dataclass(frozen=True)
class Kernel:
    """A plain definition and its tuned twin. Call it under `jit`.

    Each function takes hashable `options`, then `rows` (a pytree of batch-first arrays) and `weights` (a pytree
    that all rows share).

    Attributes:
        plain: `-> outputs`. The specification. Forward mode differentiates this.
        forward: `-> outputs, residuals`. Residuals that no gradient needs are removed as dead code.
        backward: also takes `residuals, cotangents`, and gives gradients shaped like `(rows, weights)`. What it
            gives for an integer or boolean array is ignored; by convention, the array itself.
        rowwise: whether each row of the outputs depends on that row of `rows` alone.
        predict: `-> outputs`, where there is a quicker way to them if no gradient is taken.
        learning: the `forward` and `backward` to use instead when a weight is differentiated.
        opaque: whether JAX cannot differentiate `forward` and `backward`. Second derivatives then use `plain`.
    """

    plain: Callable[..., Any]
    forward: Callable[..., tuple[Any, Any]]
    backward: Callable[..., tuple[Any, Any]]
    rowwise: bool = True
    predict: Callable[..., Any] | None = None
    learning: tuple[Callable[..., Any], Callable[..., Any]] | None = None
    opaque: bool = False

    def __call__(self, engine: str, options: Any, rows: Any, weights: Any = None) -> Any:
        sizes = [size for leaf in jax.tree.leaves((rows, weights)) for size in leaf.shape]
        # Tuned paths plan by size, which an empty array or a symbolic export does not give them.
        unplannable = any(jax.export.is_symbolic_dim(size) or size == 0 for size in sizes)
        plain = partial(self.plain, options)
        definition = Definition(plain, rows, weights)
        chosen = plain if engine == "plain" or unplannable else partial(self._tuned, options, definition)
        if not (self.rowwise and sharding.may_be_spread(rows, weights)):
            return chosen(rows, weights)

        def fnet_kernel(rows: Any, weights: Any) -> Any:
            return definition.mark(sharding.by_rows(chosen, plain, rows, weights))

        return jax.jit(fnet_kernel)(rows, weights)  # one equation, however the rows are shared out

    def _tuned(self, options: Any, definition: Definition, rows: Any, weights: Any) -> Any:
        structure: Any
        inputs, structure = jax.tree.flatten((rows, weights))
        row_count = len(jax.tree.leaves(rows))
        precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]

        def call(f: Callable[..., Any], inputs: Arrays, *more: Any) -> Any:
            # JAX traces rules after the caller's precision block has ended.
            with jax.default_matmul_precision(precision):
                return f(options, *jax.tree.unflatten(structure, inputs), *more)

        @jax.custom_jvp
        def run(*inputs: jax.Array) -> Any:
            return definition.mark(call(self.predict, inputs) if self.predict else call(self.forward, inputs)[0])

        @partial(run.defjvp, symbolic_zeros=True)
        def rule(inputs: Arrays, tangents: Arrays) -> tuple[Any, Any]:
            moving = [not isinstance(tangent, SymbolicZero) for tangent in tangents]
            learns = any(moving[row_count:])
            forward, backward = self.learning if self.learning and learns else (self.forward, self.backward)

            def of_moving(inputs: Arrays, values: Arrays) -> Arrays:
                return jax.tree.leaves(call(self.plain, substitute(inputs, moving, values)))

            def by_plain(inputs: Arrays) -> tuple[Any, Any]:
                return call(self.plain, inputs), call(forward, lax.stop_gradient(inputs))[1]

            outputs, residuals = self._differentiable(partial(call, forward), by_plain)(inputs)
            flat_outputs, output_tree = jax.tree.flatten(outputs)
            known, known_tree = jax.tree.flatten((inputs, residuals))

            def apply(known: Arrays, tangents: Arrays) -> Arrays:
                inputs, _ = jax.tree.unflatten(known_tree, known)
                return jax.jvp(partial(of_moving, inputs), (pick(inputs, moving),), (list(tangents),))[1]

            def by_hand(known: Arrays, cotangents: Arrays) -> Arrays:
                inputs, residuals = jax.tree.unflatten(known_tree, known)
                gradients = call(backward, inputs, residuals, jax.tree.unflatten(output_tree, cotangents))
                pairs = pick(list(zip(structure.flatten_up_to(gradients), inputs)), moving)
                return [gradient.astype(value.dtype) for gradient, value in pairs]

            def by_autodiff(known: Arrays, cotangents: Arrays) -> Arrays:
                inputs, _ = jax.tree.unflatten(known_tree, known)
                return jax.vjp(partial(of_moving, inputs), pick(inputs, moving))[1](list(cotangents))[0]

            transpose = self._differentiable(by_hand, by_autodiff)
            types = [jax.typeof(output).to_tangent_aval() for output in flat_outputs]
            linear = LinearMap(apply, transpose, types, len(known))
            return outputs, jax.tree.unflatten(output_tree, linear(known, pick(tangents, moving)))

        return run(*sharding.vary_alike(inputs))

    def _differentiable(self, f: Callable[..., Any], twin: Callable[..., Any]) -> Callable[..., Any]:
        if not self.opaque:
            return f
        wrapped = jax.custom_jvp(lambda *args: f(*args))
        wrapped.defjvp(partial(jax.jvp, twin))
        return wrapped
