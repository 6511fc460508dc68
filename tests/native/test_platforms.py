"""Other CPUs and operating systems, and the choice between the native and the portable path."""

import re
import shutil
import warnings
from functools import partial

import jax
import pytest
from jax.sharding import AxisType

import fnet
from fnet import layers
from fnet.layers.kernels.native import availability, compiler, cpu, elementary, ffi, launch
from fnet.testing import assert_close

from ..layers.catalogue import with_gradients
from ..support import normal, recurrent_weights, run_python
from .problems import Problem, random_problem
from .runners import between_guard_pages, planned_for, under_qemu, with_callees

X, WEIGHTS = normal(3, 5, 4), recurrent_weights("lstm", 4, 6)


def native_calls(f, *arguments):
    return jax.jit(lambda *a: f(*a)).lower(*arguments).as_text().count("custom_call @fnet_")


@pytest.mark.slow
@pytest.mark.skipif(not all(map(shutil.which, ["qemu-aarch64-static", "aarch64-linux-gnu-ld"])), reason="see .ci/run")
@pytest.mark.parametrize("problem", [*map(random_problem, range(1, 8)), Problem("lstm", (5, 3, 9, 210))], ids=str)
def test_aarch64(problem, tmp_path):
    with planned_for(cpu.NEON, 3, partial(under_qemu, tmp_path)) as launches:
        results = problem.results()
    assert len(launches) == 2
    problem.check(results)


@pytest.mark.parametrize(
    ("processor", "triple", "magic"),
    [
        (cpu.NEON, "arm64-apple-darwin", b"\xcf\xfa\xed\xfe"),
        (cpu.AVX2, "x86_64-pc-windows-msvc", b"\x64\x86"),
        pytest.param(cpu.AVX512_BF16, "x86_64-pc-windows-msvc-elf", b"\x7fELF", marks=pytest.mark.slow),
    ],
)
def test_objects_compile_and_need_nothing_else_of_the_system(processor, triple, magic):
    with planned_for(processor, runner=print) as launches:
        jax.jit(with_gradients(layers.lstm)).lower(X.astype("bfloat16"), WEIGHTS)
    handlers = [ffi.handler(launch.function, has_huge_pages=False) for launch in launches]
    for function in {function for handler in handlers for function in with_callees(handler)}:
        code = compiler.object_code(function, triple)
        assert code.startswith(magic)
        assert set(re.findall(r"declare \w+ @(?!llvm|fnet)(\w+)", function.text)) <= {"calloc", "free", "sched_yield"}
        assert not re.search(rb"chkstk|memcpy|memset|bzero|__(extend|trunc|aarch64)|fmaf", code)  # what LLVM may add


@pytest.fixture
def decide_again():
    for cache in (availability._decide, availability._warn):
        cache.cache_clear()
    yield
    availability._decide.cache_clear()
    launch._entry.cache_clear()


def test_an_untested_platform_checks_itself(decide_again, monkeypatch):
    monkeypatch.setattr(availability, "TESTED_PLATFORMS", set())
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Auto,), devices=jax.devices("cpu"))
    with warnings.catch_warnings(action="error"), jax.set_mesh(mesh):  # as in `fit`
        assert native_calls(layers.lstm, X[:2], WEIGHTS) == 1
    assert re.search(r"CPU engine: native \(.*, self-checked\)", str(fnet.devices()))


@pytest.mark.parametrize("cause", ["wrong values", "FFI is unknown", "neither AVX2 nor NEON"])
def test_otherwise_the_portable_path_runs_after_one_warning(cause, decide_again, monkeypatch):
    if cause == "wrong values":
        monkeypatch.setattr(availability, "TESTED_PLATFORMS", set())
        monkeypatch.setitem(elementary.OPERATIONS, "tanh", elementary.logistic)
        launch._entry.cache_clear()
    else:
        monkeypatch.setattr(*[(cpu, "host", lambda: None), (ffi, "version", lambda: (1, 0))]["FFI" in cause])
    problem = Problem("gru", (4, 6, 3, 5), has_sides=True)
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        assert native_calls(with_gradients(layers.lstm), X, WEIGHTS) == 0
        problem.check(problem.results())
    assert len(caught) == 1
    assert re.search(f"CPU engine: portable, because .*{cause}", str(fnet.devices()))


def test_an_export_holds_no_call_of_ours():
    f = jax.jit(with_gradients(layers.lstm))
    exported = jax.export.export(f)(X, WEIGHTS)
    assert "fnet_" not in re.sub(r"loc\(.*", "", exported.mlir_module())
    assert_close(exported.call(X, WEIGHTS), f(X, WEIGHTS))


def test_a_program_from_the_persistent_cache_finds_its_kernel(tmp_path):
    program = f"""
import jax, numpy as np, fnet
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
weights = {{"wx": np.ones((1, 1), "f"), "wh": np.ones((1, 1), "f"), "b": np.ones(1, "f")}}
print(jax.jit(lambda *a: fnet.layers.rnn(*a, activation="relu")[1])(np.ones((1, 5, 1), "f"), weights), sum(hits))
"""
    assert [run_python("-c", program) for _ in range(2)] == ["[[10.]] 0\n", "[[10.]] 1\n"]


def test_sizes_are_run_time_values():
    with planned_for() as launches:
        for shape in (3, 5, 4), (40, 77, 4), (2, 9, 4):
            assert native_calls(with_gradients(layers.lstm), normal(*shape), WEIGHTS) == 2
    assert len({launch.function for launch in launches}) == 2


def test_copies_under_vmap_are_one_call_on_several_threads():
    x, weights = normal(2, 3, 1, 200, 16), recurrent_weights("lstm", 16, 32)
    seeds = jax.tree.map(lambda w: jax.numpy.stack([w, -w]), weights)

    def f(x, seeds, engine="auto"):
        return jax.vmap(jax.vmap(partial(layers.lstm, engine=engine), (0, None)), (None, 0))(x[0], seeds)

    with planned_for() as launches:
        results = jax.jit(with_gradients(f))(x, seeds)
    assert [launch.threads for launch in launches] == [2, 2]
    assert_close(results, jax.jit(with_gradients(partial(f, engine="plain")))(x, seeds), tolerance=1e-4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_each_device_runs_its_own_rows_natively(kind):
    mesh = jax.make_mesh((2,), ("batch",), (kind,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh), planned_for(cores=4) as launches:
        x = jax.device_put(normal(64, 300, 4), jax.P("batch"))
        assert native_calls(with_gradients(layers.lstm), x, WEIGHTS) == 2
    assert [(launch.sizes[0], launch.threads) for launch in launches] == [(32, 2)] * 2


def test_gradients_that_nothing_uses_are_not_made():
    def results(*argnums):
        gradient = jax.grad(lambda x, weights: layers.lstm(x, weights)[0].sum(), argnums)
        with planned_for(runner=between_guard_pages) as launches:
            return jax.jit(gradient)(X, WEIGHTS), len(launches[-1].scratch)

    (both, most), (of_x, for_x), (of_weights, for_weights) = results(0, 1), results(0), results(1)
    assert_close(of_x + of_weights, both, tolerance=0)
    assert max(for_x, for_weights) < most


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_seeds_that_are_spread_over_devices(kind):
    seeds = jax.tree.map(lambda w: jax.numpy.stack([w, -w]), WEIGHTS)
    f = jax.jit(jax.vmap(with_gradients(layers.lstm), (None, 0)))
    expected = jax.device_get(f(X, seeds))
    with jax.set_mesh(jax.make_mesh((2,), ("seed",), (kind,), devices=jax.devices("cpu"))):
        assert_close(f(X, jax.device_put(seeds, jax.P("seed"))), expected, tolerance=1e-4)
