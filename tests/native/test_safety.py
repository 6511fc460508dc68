"""Kernels touch only their own memory, and give the same bits however many threads run them."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from fnet import layers
from fnet.layers.kernels.native import cpu
from fnet.testing import assert_close

from ..layers.catalogue import with_gradients
from ..support import normal, recurrent_weights, run_python
from .problems import Problem, random_problem
from .runners import between_guard_pages, planned_for

SEEDS = [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 42))]


def same_bits(a, b):
    return [np.asarray(x).tobytes() for x in jax.tree.leaves(a)] == [
        np.asarray(x).tobytes() for x in jax.tree.leaves(b)
    ]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_shapes_between_guard_pages(seed):
    """With more threads than cores. Every third pair of seeds has a CPU with fewer features."""
    problem, host = random_problem(seed), cpu.host()
    lesser = [host, cpu.AVX2, cpu.AVX512 if host.multiplies_bfloat16 else host][seed // 2 % 3] if host.is_x86 else host
    with planned_for(lesser, 7, between_guard_pages) as launches:
        results = problem.results()
    assert [launch.function.cpu for launch in launches] == [lesser] * 2
    problem.check(results)


@pytest.mark.parametrize(
    ("problem", "threads"),
    [(Problem("lstm", (600, 40, 8, 24), has_sides=True), 32), (Problem("lstm", (70, 5, 90, 530), has_sides=True), 64)],
    ids=["rows", "units"],
)
def test_the_bits_do_not_depend_on_the_threads(problem, threads):
    with planned_for(cores=1):
        expected = problem.results()
    with planned_for(cores=64):  # of which XLA's pool has few
        assert same_bits(problem.results(), expected)
    with planned_for(cores=64, runner=between_guard_pages) as launches:
        assert same_bits(problem.results(), expected)
    assert min(launch.threads for launch in launches) >= threads


def test_all_threads_flush_denormal_numbers_alike():
    x, weights = np.tile(normal(1, 50, 32, scale=1e-37), (64, 1, 1)), recurrent_weights("rnn", 32, 32)
    for _ in range(20):
        y = layers.rnn(x, weights | {"b": np.zeros(32)}, activation="relu")[0]
        assert y.any()
        assert same_bits(y, np.tile(y[:1], (64, 1, 1)))


def test_several_python_threads_build_and_run_at_once():
    def run(index):
        hidden = [24, 200][index % 2]
        arguments = normal(16, 20, 30).astype(np.float16), recurrent_weights("gru", 30, hidden)
        step = jax.jit(with_gradients(layers.gru))
        return [jax.device_get(step(*arguments)) for _ in range(15)]

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(run, range(6)))
    for index, repeats in enumerate(results):
        assert all(same_bits(result, results[index % 2][0]) for result in repeats)


def test_a_batch_of_empty_rows_has_zero_gradients():
    x, weights = normal(20, 9, 5) * np.nan, recurrent_weights("lstm", 5, 7)
    with planned_for(runner=between_guard_pages):
        results = jax.jit(with_gradients(lambda *a: layers.lstm(*a, lengths=np.zeros(20, int))))(x, weights)
    assert_close(results, jax.tree.map(np.zeros_like, results), tolerance=0)


def test_a_failure_to_allocate_is_an_error():
    program = """
import ctypes, jax, numpy as np, fnet
from fnet.layers.kernels.native import compiler

functions, is_full = compiler.system_functions(), True
functions["calloc"].restype = ctypes.c_void_p
signature = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
calloc = signature(lambda count, size: None if is_full else functions["calloc"](count, size))
compiler.system_functions = lambda: functions | {"calloc": calloc}
arguments = np.ones((1, 1, 1)), {"wx": np.ones((1, 1)), "wh": np.ones((1, 1)), "b": np.ones(1)}
try:
    jax.block_until_ready(fnet.layers.rnn(*arguments))
except jax.errors.JaxRuntimeError as error:
    print(error)
is_full = False
print(fnet.layers.rnn(*arguments, activation="relu")[1])
"""
    output = run_python("-c", program)
    assert "RESOURCE_EXHAUSTED: fnet: out of memory" in output
    assert output.endswith("[[2.]]\n")
