"""Whole models: a training step with Adam, through a user's own `jit` and through `fit`; or inference."""

import queue
import threading
import time
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fnet

from . import harness, zoo
from .harness import Case, Program
from .peers import with_equinox, with_flax

RATE = 1e-4
OPTIMIZER = optax.adam(RATE)
WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}  # `fit` compiles with this, so the peers may too
PEERS = {"flax": with_flax, "equinox": with_equinox}


def example(entry: zoo.Entry, shape: tuple[int, ...]) -> tuple[dict[str, Any], Any, Any]:
    """A batch, the parameters and the state."""
    random = np.random.default_rng(0)
    batch = {"x": random.integers(0, entry.vocabulary, shape) if entry.vocabulary else harness.normal(*shape)}
    if entry.side == "lengths":
        batch["lengths"] = random.integers(shape[1] // 2, shape[1] + 1, shape[0])
    elif entry.side == "cont":
        batch["cont"] = random.random(shape[:2]) > 0.05
    params, state = entry.model.init(jax.random.key(0), batch["x"])
    logits = jax.eval_shape(partial(entry.model.apply, train=False), params, state, batch["x"])[0]
    batch["y"] = random.integers(0, logits.shape[-1], logits.shape[:-1])
    return jax.tree.map(jnp.asarray, batch), params, state


def sides_of(batch: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in batch.items() if name not in "xy"}


def real_steps(batch: dict[str, Any]) -> Any:
    return jnp.arange(batch["x"].shape[1]) < batch["lengths"][:, None] if "lengths" in batch else None


def stepping(library: str, step: Any, carried: Any, batch: Any, **options: Any) -> Program:
    """Repeats `carried, loss = step(carried, batch)` in place. Its result is the first two losses."""
    program = harness.compiled(library, step, carried, batch, result=None, donate_argnums=0, **options)
    executable, carried = program.call.func, jax.tree.map(jnp.copy, carried)  # type: ignore[attr-defined]

    def call() -> Any:
        nonlocal carried
        carried, loss = executable(carried, batch)
        return loss

    program.call, program.result = call, [call(), call()]
    return program


def own_jit(entry: zoo.Entry, batch: Any, params: Any, state: Any) -> Iterator[Program]:
    train_step = fnet.train_step(entry.model, loss=fnet.losses.cross_entropy, optimizer=OPTIMIZER)

    def step(carried: Any, batch: Any) -> Any:
        done = train_step(*carried, batch)
        return (done.params, done.state, done.opt_state), done.loss

    for placed in harness.placements("fnet", step, (params, state, OPTIMIZER.init(params)), batch, False):
        yield stepping("fnet", *placed)


def through_fit(
    entry: zoo.Entry, batch: Any, params: Any, state: Any, steps: int, stop: threading.Event, data: Any = None
) -> Program:
    """Each call lets `fit`, which waits in a thread, run one more epoch."""
    go: queue.Queue[None] = queue.Queue()
    done: queue.Queue[None] = queue.Queue()

    def pause(_: fnet.Run) -> bool:
        done.put(None)
        while not stop.is_set() and threading.main_thread().is_alive():
            try:
                return bool(go.get(timeout=1))
            except queue.Empty:
                continue
        return True

    data = data or jax.tree.map(lambda array: np.concatenate([array] * steps), batch)
    options: Any = {"params": params, "state": state, "batch_size": len(batch["x"]), "epochs": 10**6, "callback": pause}
    run = partial(
        fnet.fit, entry.model, data, loss=fnet.losses.cross_entropy, optimizer=OPTIMIZER, progress=False, **options
    )
    threading.Thread(target=run).start()
    done.get(timeout=600)
    return Program("fit", lambda: (go.put(None), done.get(timeout=600)), steps=steps)  # type: ignore[func-returns-value]


def jax_peer(library: str, entry: zoo.Entry, batch: Any, params: Any) -> Iterator[Program]:
    peer = PEERS[library]
    built, rowwise = peer.build(entry.model, params), "BatchNorm" not in repr(entry.model)

    def losses(weights: Any, state: Any, batch: Any) -> Any:
        logits, state = built.apply(weights, state, batch["x"], True, sides_of(batch))
        return optax.softmax_cross_entropy_with_integer_labels(
            peer.layout(entry.model, logits, back=True), batch["y"]
        ), state

    batch = {**batch, "x": peer.layout(entry.model, batch["x"])}
    forms = harness.placements(
        library, lambda both, batch: losses(*both, batch), (built.weights, built.state), batch, rowwise
    )
    for f, (weights, state), own_batch in forms:

        def step(carried: Any, batch: Any, f: Any = f) -> Any:
            def mean_loss(current: Any) -> Any:
                values, state = f((current, carried[1]), batch)
                return values.mean(where=real_steps(batch)), state

            (loss, state), gradients = jax.value_and_grad(mean_loss, has_aux=True)(carried[0])
            updates, opt_state = OPTIMIZER.update(gradients, carried[2], carried[0])
            return (optax.apply_updates(carried[0], updates), state, opt_state), loss

        for options in (None, WIDE_VECTORS):
            yield stepping(
                library, step, (weights, state, OPTIMIZER.init(weights)), own_batch, compiler_options=options
            )


def torch_model(entry: zoo.Entry, batch: Any, params: Any, compiled: bool = False) -> tuple[Any, Any]:
    """The module, and a function that gives its logits in our layout."""
    import torch

    from .peers import with_torch

    module = with_torch.build(
        entry.model, params, batch["x"].ndim - 2, jax.tree.map(with_torch.tensor, sides_of(batch))
    )
    x = with_torch.layout(entry.model, with_torch.tensor(batch["x"]))
    torch.compiler.reset()  # or it would take the next size for a dynamic one
    run = torch.compile(module) if compiled else module
    return module, lambda: with_torch.layout(entry.model, run(x), back=True)


def torch_step(entry: zoo.Entry, batch: Any, params: Any, compiled: bool) -> Program:
    import torch

    module, logits = torch_model(entry, batch, params, compiled)
    optimizer, real = torch.optim.Adam(module.parameters(), RATE, fused=True), real_steps(batch)
    labels = torch.tensor(np.where(True if real is None else real, batch["y"], -100)).long().flatten()

    def call() -> float:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(logits().flatten(0, -2), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return Program("torch.compile" if compiled else "torch", call, [call(), call()])


def training(entry: zoo.Entry, shape: tuple[int, ...], stop: threading.Event, compile_torch: bool) -> Iterator[Program]:
    batch, params, state = example(entry, shape)
    yield from (ours := list(own_jit(entry, batch, params, state)))
    start = time.perf_counter()
    ours[0].call().block_until_ready()
    yield through_fit(entry, batch, params, state, int(np.clip(0.3 / (time.perf_counter() - start), 6, 200)), stop)
    for library in PEERS:
        yield from jax_peer(library, entry, batch, params)
    if harness.HAS_TORCH:
        yield torch_step(entry, batch, params, False)
        # It leaves PyTorch's recurrent layers as they are, and would unroll the policy's loop over time.
        if compile_torch and not any(cell in repr(entry.model) for cell in ("LSTM", "GRU")):
            yield torch_step(entry, batch, params, True)


def inference(entry: zoo.Entry, shape: tuple[int, ...]) -> Iterator[Program]:
    batch, params, state = example(entry, shape)
    real = real_steps(batch)

    def result(logits: Any) -> list[Any]:
        return [np.asarray(logits) if real is None else np.asarray(logits)[np.asarray(real)]]

    def ours(weights: Any, batch: Any) -> Any:
        return entry.model.apply(*weights, batch["x"], train=False, **sides_of(batch))[0]

    for placed in harness.placements("fnet", ours, (params, state), batch, True):
        yield harness.compiled("fnet", *placed, result=result)
    for library, peer in PEERS.items():
        built = peer.build(entry.model, params)

        def theirs(weights: Any, batch: Any, built: Any = built, peer: Any = peer) -> Any:
            return peer.layout(entry.model, built.apply(*weights, batch["x"], False, sides_of(batch))[0], back=True)

        own_batch = {**batch, "x": peer.layout(entry.model, batch["x"])}
        for placed in harness.placements(library, theirs, (built.weights, built.state), own_batch, True):
            yield harness.compiled(library, *placed, result=result)
    if harness.HAS_TORCH:
        import torch

        module, logits = torch_model(entry, batch, params)
        module.eval()
        call = torch.inference_mode()(logits)
        yield Program("torch", call, result(call()))


def cases(options: Namespace) -> Iterator[Case]:
    for entry in zoo.ENTRIES:
        shapes = entry.shapes[2:] if options.fresh else entry.shapes[:2]
        for shape in [(batch, *shapes[0][1:]) for batch in (1, 64)] if options.forward else shapes:
            stop = threading.Event()
            programs = (
                partial(inference, entry, shape)
                if options.forward
                else partial(training, entry, shape, stop, options.torch_compile)
            )
            yield Case(f"{entry.name}, {'x'.join(map(str, shape))}", programs, 1e-2)
            stop.set()
