"""Timing several implementations of one thing in turn, once they are seen to agree."""

import importlib.util
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

HAS_TORCH = importlib.util.find_spec("torch") is not None
ROUNDS = 5


@dataclass
class Program:
    """One form of one library's implementation. `result` holds what must agree with the others'."""

    library: str
    call: Callable[[], Any]
    result: list[Any] | None = None
    compile_seconds: float | None = None
    temporary_bytes: int | None = None
    steps: int = 1
    times: list[float] = field(default_factory=list)

    @property
    def milliseconds(self) -> float:
        return 1e3 * statistics.median(self.times) / self.steps


@dataclass
class Case:
    """`flops`, where given, are compared with the speed of a large matrix product in `dtype`."""

    name: str
    programs: Callable[[], Iterable[Program]]
    tolerance: float = 1e-3
    flops: float | None = None
    dtype: str = "float32"


def normal(*shape: int, dtype: Any = "float32", scale: float = 1.0, seed: int = 0) -> jax.Array:
    return jax.numpy.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32) * scale, dtype)


def compiled(library: str, f: Callable[..., Any], *args: Any, result: Any = jax.tree.leaves, **options: Any) -> Program:
    """`jit(f)(*args)`. Compile time includes tracing."""
    start = time.perf_counter()
    executable = jax.jit(f, **options).lower(*args).compile()
    seconds, temporary = time.perf_counter() - start, executable.memory_analysis().temp_size_in_bytes  # type: ignore[union-attr]
    call = partial(executable, *args)
    return Program(library, call, result and result(call()), seconds, temporary)


def placements(library: str, f: Any, weights: Any, rows: Any, rowwise: bool) -> Iterator[tuple[Any, Any, Any]]:
    """`f(weights, rows)` with its arguments on one device, then, if there are several, with the rows split."""
    yield f, weights, rows
    if jax.device_count() == 1 or len(jax.tree.leaves(rows)[0]) % jax.device_count():
        return
    mesh = jax.make_mesh((jax.device_count(),), ("batch",), (AxisType.Auto,))

    def under_mesh(*args: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return f(*args)

    # The peers' best form is shard_map wherever rows are independent.
    by_rows = jax.shard_map(f, mesh=mesh, in_specs=(P(), P("batch")), out_specs=P("batch"), check_vma=False)
    split = by_rows if rowwise and library != "fnet" else under_mesh
    yield (
        split,
        jax.device_put(weights, NamedSharding(mesh, P())),
        jax.device_put(rows, NamedSharding(mesh, P("batch"))),
    )


def layer_programs(
    library: str, f: Any, weights: Any, x: jax.Array, backward: bool, rowwise: bool = True, ours: Any = None
) -> Iterator[Program]:
    """`y = f(weights, x)` and, with `backward`, all gradients. `ours` maps y and dx to our layout."""
    for placed, own_weights, own_x in placements(library, f, weights, x, rowwise):
        if not backward:
            yield compiled(library, placed, own_weights, own_x, result=lambda y: [ours(y) if ours else y])
            continue

        def both(weights: Any, x: jax.Array, dy: jax.Array, f: Any = placed) -> Any:
            y, pull_back = jax.vjp(f, weights, x)
            return y, pull_back(dy)

        def result(outputs: Any) -> list[Any]:
            return [ours(array) if ours else array for array in (outputs[0], outputs[1][1])]

        y = jax.jit(placed)(own_weights, own_x)
        yield compiled(library, both, own_weights, own_x, jax.numpy.cos(y), result=result)


def torch_layer_program(f: Any, weights: list[Any], x: Any, backward: bool, ours: Any = lambda t: t) -> Program:
    """The twin of `layer_programs`, for `f(x)`."""
    import torch

    def forward() -> list[Any]:
        with torch.inference_mode():
            return [f(x)]

    def both() -> list[Any]:
        y = f(x)
        gradients = torch.autograd.grad(y, [x, *weights], dy)
        if y.is_cuda:
            torch.cuda.synchronize()
        return [y, *gradients]

    dy = f(x.requires_grad_(backward)).detach().cos()
    call = both if backward else forward
    return Program("torch", call, [ours(tensor).detach().float().cpu().numpy() for tensor in call()[:2]])


def check_agreement(case: Case, programs: list[Program]) -> None:
    first, *others = (program for program in programs if program.result is not None)
    for other in others:
        for a, b in zip(first.result or (), other.result or (), strict=True):
            a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
            error = np.linalg.norm(a - b) / np.linalg.norm(b) if a.shape == b.shape else np.inf
            if not error <= case.tolerance:
                raise SystemExit(f"{case.name}: {first.library} and {other.library} differ by {error:.2g}")


def settle() -> None:
    """Waits, for up to a second, until the last library's threads have stopped spinning."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return


def measure(programs: list[Program], seconds: float) -> None:
    """Takes turns, so that a machine's drift falls on all alike. A turn's first call is dropped if there are more."""
    for _ in range(ROUNDS):
        for program in programs:
            if sum(program.times) > 4 * seconds and len(program.times) >= 3:
                continue
            settle()
            times: list[float] = []
            while sum(times) < seconds / ROUNDS:
                start = time.perf_counter()
                jax.block_until_ready(program.call())
                times.append(time.perf_counter() - start)
            program.times += times[1:] or times


def run(case: Case, seconds: float) -> dict[str, Program]:
    """Each library's quickest form."""
    programs = list(case.programs())
    check_agreement(case, programs)
    for program in programs:
        program.result = None
    measure(programs, seconds)
    return {
        library: min((p for p in programs if p.library == library), key=lambda p: p.milliseconds)
        for library in dict.fromkeys(program.library for program in programs)
    }


def peak_flops(dtype: str) -> float:
    a = normal(2048, 2048, dtype=dtype)
    program = compiled("", partial(jax.numpy.dot, preferred_element_type="float32"), a, a)
    measure([program], 0.5)
    return 2 * 2048**3 / min(program.times)
