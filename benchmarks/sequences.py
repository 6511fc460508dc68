"""Attention, its cache, CTC, and what lengths cost a whole model."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax

import fnet

from . import harness
from .harness import Case, Program, normal

# (N, T, heads, D)
ATTENTION = [(32, 32, 4, 16), (16, 128, 4, 32), (8, 256, 8, 64), (2, 1024, 4, 64)]
FRESH_ATTENTION = [(3, 50, 2, 24), (20, 97, 6, 40), (5, 600, 3, 48)]
# (N, T, classes, labels)
CTC = [(4, 50, 12, 8), (32, 200, 32, 40), (16, 800, 32, 150), (16, 200, 1000, 40)]
FRESH_CTC = [(7, 90, 40, 20), (50, 333, 70, 60)]


def attention(shape: tuple[int, ...], causal: bool, backward: bool) -> Iterator[Program]:
    x, mask = normal(3, *shape), jnp.tri(shape[1], dtype=bool)[None, None] if causal else None
    forms = [
        ("fnet", partial(fnet.layers.attention, causal=causal)),
        ("flax", partial(flax.linen.dot_product_attention, mask=mask)),
        ("flax", partial(jax.nn.dot_product_attention, is_causal=causal)),
    ]
    for library, f in forms:
        yield from harness.layer_programs(library, lambda _, x, f=f: f(*x), (), tuple(x), backward, ours=np.array)
    if harness.HAS_TORCH:
        import torch

        def theirs(x: Any) -> Any:
            by_head = x.transpose(2, 3).unbind()
            return torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=causal).transpose(1, 2)

        yield harness.torch_layer_program(theirs, [], torch.tensor(np.array(x)), backward)


def ctc(shape: tuple[int, ...], backward: bool) -> Iterator[Program]:
    batch, steps, classes, count = shape
    random, x = np.random.default_rng(0), normal(batch, steps, classes)
    labels = random.integers(1, classes, (batch, count), np.int32)
    lengths = [random.integers(3 * n // 4, n + 1, batch, np.int32) for n in (steps, count)]

    def ours(x: Any, labels: Any, lengths: Any) -> Any:
        return fnet.losses.ctc(x, labels, output_lengths=lengths[0], target_lengths=lengths[1])

    def with_optax(x: Any, labels: Any, lengths: Any) -> Any:
        paddings = [(jnp.arange(n)[None] >= own[:, None]) * 1.0 for n, own in zip((steps, count), lengths)]
        return optax.ctc_loss(x, paddings[0], labels, paddings[1])

    for library, f in (("fnet", ours), ("optax", with_optax)):
        total = lambda *args, f=f: f(*args).sum()  # noqa: E731
        yield harness.compiled(library, jax.value_and_grad(total) if backward else total, x, labels, lengths)
    if harness.HAS_TORCH:
        import torch

        logits, rest = torch.tensor(np.array(x), requires_grad=backward), [torch.tensor(a) for a in (labels, *lengths)]

        def theirs() -> list[Any]:
            loss = torch.nn.functional.ctc_loss(logits.log_softmax(-1).transpose(0, 1), *rest, reduction="sum")
            return [loss.detach(), *(torch.autograd.grad(loss, logits) if backward else ())]

        yield Program("torch", theirs, theirs())


def cached_step(batch: int, room: int, features: int) -> Iterator[Program]:
    """A stream that fills its cache one step at a time, as in sampling."""
    model, x = fnet.MultiHeadAttention(4, causal=True, max_steps=room), normal(room, batch, 1, features)
    params, _ = model.init(jax.random.key(0), x[0])

    def ours(params: Any, carry: Any, x: Any) -> Any:
        return jax.lax.scan(lambda carry, x: model.stream(params, {}, carry, x)[::-2], carry, x)[1]

    peer = flax.linen.MultiHeadDotProductAttention(4, decode=True)
    w, b = (np.split(params["in_proj"][name], 3, -1) for name in "wb")
    weights = {
        name: {"kernel": w[n].reshape(features, 4, -1), "bias": b[n].reshape(4, -1)}
        for n, name in enumerate(("query", "key", "value"))
    }
    weights["out"] = {"kernel": params["out_proj"]["w"].reshape(4, -1, features), "bias": params["out_proj"]["b"]}

    def theirs(weights: Any, cache: Any, x: Any) -> Any:
        return jax.lax.scan(
            lambda cache, x: peer.apply({"params": weights, **cache}, x, mutable="cache")[::-1], cache, x
        )[1]

    cache = {"cache": peer.init(jax.random.key(0), jnp.zeros((batch, room, features)))["cache"]}
    for program in (
        harness.compiled("fnet", ours, params, model.zero_carry(x[0]), x),
        harness.compiled("flax", theirs, jax.device_put(weights), cache, x),
    ):
        program.steps = room
        yield program


def excited(x: Any) -> Any:
    return x * jax.nn.sigmoid(x.mean(1, keepdims=True))


MODELS = {
    "convolutions and a GRU": fnet.Sequential(
        fnet.Conv(64, 3, stride=2), fnet.BatchNorm(), fnet.layers.relu, fnet.GRU(64, bidirectional=True), fnet.Dense(8)
    ),
    "squeeze and excite": fnet.Sequential(*[fnet.Conv(64, 3), fnet.layers.relu, excited] * 3),
    "transformer block": fnet.Sequential(
        fnet.Residual(fnet.Sequential(fnet.LayerNorm(), fnet.MultiHeadAttention(4))),
        fnet.Residual(fnet.Sequential(fnet.LayerNorm(), fnet.Dense(256), fnet.layers.gelu, fnet.Dense(64))),
    ),
}


def with_lengths(model: fnet.Module, jit: bool, backward: bool) -> Iterator[Program]:
    """The rows are full, so that the results agree, but the compiler cannot know that."""
    x = normal(16, 128, 64)
    params, state = model.init(jax.random.key(0), x)

    def f(x: Any, params: Any, sides: Any) -> Any:
        return jnp.sin(model.apply(params, state, x, train=backward, **sides)[0]).sum()

    run = jax.value_and_grad(f, (0, 1)) if backward else f
    for name, sides in {"lengths": {"lengths": jnp.full(16, 128)}, "none": {}}.items():
        call = partial(jax.jit(run) if jit else run, x, params, sides)
        yield Program(name, call, jax.tree.leaves(call())[:2])


def cases(options: Namespace) -> Iterator[Case]:
    backward = not options.forward
    for shape in FRESH_ATTENTION if options.fresh else ATTENTION:
        for causal in (False, True):
            name = f"{'causal ' * causal}attention, {'x'.join(map(str, shape))}"
            yield Case(name, partial(attention, shape, causal, backward))
    for shape in FRESH_CTC if options.fresh else CTC:
        yield Case(f"CTC, {'x'.join(map(str, shape[:3]))} to {shape[3]} labels", partial(ctc, shape, backward), 5e-3)
    for shape in [(3, 100, 96), (10, 700, 192)] if options.fresh else [(1, 256, 128), (16, 512, 256)]:
        yield Case(f"a cached step, {'x'.join(map(str, shape))}", partial(cached_step, *shape))
    for name, model in MODELS.items():
        for jit in (True, False):
            yield Case(f"{name}{', without jit' * (not jit)}", partial(with_lengths, model, jit, backward))
