"""What the other suites leave out: calls without `jit`, masks, streaming, `vmap`, and the gradient checker."""

import subprocess
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

import fnet

from . import harness, models, zoo
from .harness import Case, Program, normal
from .peers import with_flax


def gradient_of(f: Any) -> Any:
    return jax.grad(lambda *args: jax.numpy.sin(f(*args)).sum(), (0, 1))


def without_jit(model: fnet.Module, shape: tuple[int, ...], backward: bool) -> Iterator[Program]:
    x = normal(*shape)
    params, state = model.init(jax.random.key(0), x)
    flax = with_flax.build(model, params)
    forms = {
        "fnet": (lambda p, x: model.apply(p, state, x, train=True)[0], params),
        "flax": (lambda p, x: flax.apply(p, flax.state, x, True, {})[0], flax.weights),
    }
    for library, (f, weights) in forms.items():
        call = partial(gradient_of(f) if backward else f, weights, x)
        yield Program(library, call, [call()[1] if backward else call()])
    yield harness.compiled(
        "jitted", gradient_of(forms["fnet"][0]) if backward else forms["fnet"][0], params, x, result=None
    )


def with_masks(model: fnet.Module, shape: tuple[int, ...]) -> Iterator[Program]:
    """The masks hide nothing, so that the results agree, but the compiler cannot know that."""
    x = normal(*shape)
    params, _ = model.init(jax.random.key(0), x)
    masks = {"cont": jax.numpy.ones(shape[:2], bool), "lengths": jax.numpy.full(shape[0], shape[1])}
    f = gradient_of(lambda p, x, sides: model.apply(p, {}, x, **sides)[0])
    for name, sides in {
        "none": {},
        "cont": {"cont": masks["cont"]},
        "lengths": {"lengths": masks["lengths"]},
        "both": masks,
    }.items():
        yield harness.compiled(name, f, params, x, sides)


def many_seeds(model: fnet.Module, shape: tuple[int, ...]) -> Iterator[Program]:
    x = normal(*shape)
    params = jax.vmap(lambda key: model.init(key, x)[0])(jax.random.split(jax.random.key(0), 8))
    flax = with_flax.build(model, jax.tree.map(lambda p: p[0], params))
    weights = jax.vmap(lambda p: with_flax.build(model, p).weights)(params)
    for library, f, own in (
        ("fnet", lambda p, x: model.apply(p, {}, x)[0], params),
        ("flax", lambda p, x: flax.apply(p, None, x, True, {})[0], weights),
    ):
        yield harness.compiled(
            library, gradient_of(jax.vmap(f, (0, None))), own, x, result=lambda gradients: [gradients[1]]
        )


def gradient_check() -> Iterator[Program]:
    """5,120 elements in all. Each of our calls compiles afresh."""
    x = normal(4, 10, 20)
    weights = fnet.LSTM(24).init(jax.random.key(0), x)[0]["l0"]

    def ours() -> None:
        jax.clear_caches()
        fnet.testing.check_gradients(lambda x, weights: fnet.layers.lstm(x, weights)[0], x, weights)

    yield Program("fnet", ours, [])
    if harness.HAS_TORCH:
        import torch

        lstm = torch.nn.LSTM(20, 24, batch_first=True).double()
        names = ["weight_ih_l0", "weight_hh_l0", "bias_ih_l0"]
        inputs = [
            torch.tensor(np.array(x), dtype=torch.float64, requires_grad=True),
            *(getattr(lstm, name) for name in names),
        ]

        def f(x: Any, *values: Any) -> Any:
            return torch.func.functional_call(lstm, dict(zip(names, values)), x)[0]

        yield Program("torch", partial(torch.autograd.gradcheck, f, inputs), [])


def loops(entry: zoo.Entry, steps: int, stop: threading.Event) -> Iterator[Program]:
    """An epoch of `fit`, and of the jitted loop over shuffled NumPy arrays that a user would write."""
    batch, params, state = models.example(entry, entry.shapes[0])
    yield models.through_fit(entry, batch, params, state, steps, stop)
    data = jax.tree.map(lambda array: np.concatenate([array] * steps), batch)

    def batches() -> Iterator[Any]:
        for rows in np.split(np.random.permutation(len(data["x"])), steps):
            yield {name: array[rows] for name, array in data.items()}

    yield own_loop(entry, params, state, steps, batches)


def from_examples(entry: zoo.Entry, steps: int, stop: threading.Event) -> Iterator[Program]:
    """An epoch of `fit` on a PyTorch `Dataset`, and of the jitted loop that a `DataLoader` feeds from it."""
    import torch

    batch, params, state = models.example(entry, entry.shapes[0])
    dataset = torch.utils.data.TensorDataset(*(torch.tensor(np.concatenate([batch[name]] * steps)) for name in "xy"))
    yield models.through_fit(entry, batch, params, state, steps, stop, dataset)
    loader = torch.utils.data.DataLoader(dataset, len(batch["x"]), shuffle=True)
    yield own_loop(entry, params, state, steps, lambda: ((x.numpy(), y.numpy()) for x, y in loader))


def own_loop(entry: zoo.Entry, params: Any, state: Any, steps: int, batches: Any) -> Program:
    train_step = fnet.train_step(entry.model, loss=fnet.losses.cross_entropy, optimizer=models.OPTIMIZER)
    step = jax.jit(lambda carried, batch: train_step(*carried, batch)[:3], donate_argnums=0)
    carried = jax.tree.map(jax.numpy.copy, (params, state, models.OPTIMIZER.init(params)))

    def epoch() -> Any:
        nonlocal carried
        for batch in batches():
            carried = step(carried, batch)
        return carried

    epoch()
    return Program("own loop", epoch, [], steps=steps)


def imports() -> Iterator[Program]:
    for name in ("fnet", "jax, optax"):
        yield Program(name, partial(subprocess.run, [sys.executable, "-c", f"import {name}"], check=True), [])


def cases(options: Namespace) -> Iterator[Case]:
    for backward in (False, True):
        for name, model, shape in (
            ("LSTM", fnet.LSTM(128), (16, 200, 64)),
            ("small CNN", zoo.SMALL_CNN, (64, 28, 28, 1)),
        ):
            yield Case(f"{name} without jit{', gradient' * backward}", partial(without_jit, model, shape, backward))
    for kind in (fnet.LSTM, fnet.GRU):
        for *shape, hidden in ((16, 500, 16, 32), (16, 200, 64, 128), (32, 100, 128, 256)):
            yield Case(f"{kind.__name__} masks, {shape} to {hidden}", partial(with_masks, kind(hidden), tuple(shape)))
    yield Case("LSTM, 8 seeds under vmap", partial(many_seeds, fnet.LSTM(64), (16, 100, 32)))
    for entry in (entry for entry in zoo.ENTRIES if entry.name in ("small CNN", "LeNet", "policy")):
        stop = threading.Event()
        yield Case(f"fit, {entry.name}", partial(loops, entry, 100, stop))
        stop.set()
        if harness.HAS_TORCH and not entry.side:
            stop = threading.Event()
            yield Case(f"fit from a Dataset, {entry.name}", partial(from_examples, entry, 100, stop))
            stop.set()
    yield Case("exhaustive gradient check", gradient_check)
    yield Case("import", imports)
