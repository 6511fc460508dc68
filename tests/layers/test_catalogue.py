"""Every public layer, under every transformation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import fnet
from fnet import layers
from fnet.layers import pooling
from fnet.layers.kernels import matmul, scheduling, winograd
from fnet.testing import assert_close, check_layer

from ..support import KEY, normal
from .catalogue import FUNCTIONS, MIXES_ROWS, MODULES, with_gradients

every_function = pytest.mark.parametrize("name", FUNCTIONS)


def test_the_catalogue_is_complete():
    assert {name.split("/")[0] for name in FUNCTIONS} == set(layers.__all__)
    public = {value for name in fnet.__all__ if isinstance(value := getattr(fnet, name), type)}
    assert {type(module) for module, _ in MODULES} == {c for c in public if issubclass(c, fnet.Module)} - {fnet.Module}


@every_function
def test_function(name):
    check_layer(*FUNCTIONS[name])


@pytest.mark.parametrize(("module", "x"), MODULES, ids=[type(module).__name__ for module, _ in MODULES])
def test_module(module, x):
    check_layer(module, x, dtypes=["bfloat16"])


@every_function
def test_scan_checkpoint_sharding_and_export(name):
    f, x, *weights = FUNCTIONS[name]
    expected = jax.jit(with_gradients(f))(x, *weights)

    def check(g, *args):
        assert_close(jax.jit(with_gradients(g))(*(args or (x, *weights))), expected, tolerance=1e-4)

    def scanned(x, *weights):
        _, ys = jax.lax.scan(lambda _, x: (None, jax.checkpoint(f)(x, *weights)), None, jnp.stack([x, x]))
        return jax.tree.map(lambda y: y[1], ys)

    check(scanned)
    check(lambda x, *w: jax.tree.map(lambda y: y[1], jax.vmap(lambda x: f(x, *w))(jnp.stack([x, x]))))
    exported = jax.export.export(jax.jit(with_gradients(f)), platforms=["cpu", "cuda"])(x, *weights)
    assert_close(exported.call(x, *weights), expected, tolerance=1e-4)

    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2,), ("batch",), (kind,), devices=jax.devices("cpu"))
        with jax.set_mesh(mesh):
            placed = jax.device_put(x, P("batch")), *jax.device_put(weights, P())
            check(f, *placed)
            if kind is AxisType.Auto and name not in MIXES_ROWS:
                check(jax.shard_map(f, in_specs=(P("batch"), *[P()] * len(weights)), out_specs=P("batch")), *placed)


@pytest.mark.parametrize("name", ["dense", "dense/wide", "conv", "conv/winograd", "embed", "max_pool"])
def test_the_paths_for_large_arrays_compose_too(name, monkeypatch, request):
    monkeypatch.setattr(scheduling, "LARGE", 0)
    monkeypatch.setattr(matmul, "LARGE", 0)
    monkeypatch.setattr(pooling, "LARGE", 0)
    monkeypatch.setattr(winograd, "WORTH_ALONE", 0.1)
    monkeypatch.setattr(winograd, "WORTH_SHARED", 0.1)
    jax.clear_caches()
    request.addfinalizer(jax.clear_caches)
    check_layer(*FUNCTIONS[name], dtypes=["bfloat16"])
    test_scan_checkpoint_sharding_and_export(name)


@every_function
def test_empty_batch_symbolic_batch_and_output_dtype(name):
    f, x, *weights = FUNCTIONS[name]
    y, gradients = (
        with_gradients(f)(x[:0], *weights) if name in MIXES_ROWS else jax.eval_shape(with_gradients(f), x[:0], *weights)
    )
    assert jax.tree.leaves(y)[0].shape[0] == 0
    assert all(np.isfinite(g).all() for g in jax.tree.leaves(gradients) if isinstance(g, jax.Array))
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, ...", like=x.shape), jnp.asarray(x).dtype)
    assert_close(jax.export.export(jax.jit(f))(any_batch, *weights).call(x, *weights), f(x, *weights))
    for dtype in (jnp.bfloat16, jnp.float16) if x.dtype.kind == "f" else ():
        assert jax.tree.leaves(jax.eval_shape(f, x.astype(dtype), *weights))[0].dtype == dtype


@pytest.mark.parametrize("name", sorted(FUNCTIONS.keys() - {"embed", "softmax", "batch_norm"}))
def test_nan_stays_nan(name):
    f, x, *weights = FUNCTIONS[name]
    x = x.copy()
    x[(0,) * x.ndim] = np.nan
    assert np.isnan(jax.tree.leaves(f(x, *weights))[0][0]).any()


@pytest.mark.parametrize("name", ["dense", "conv", "lstm", "max_pool", "layer_norm"])
def test_hessian_equals_that_of_numerical_differences(name):
    f, x, *weights = FUNCTIONS[name]
    with jax.enable_x64(True):
        x = x[:1].astype(np.float64)

        def scalar(x):
            return jnp.sin(jax.tree.leaves(f(x, *weights))[0]).sum()

        gradient, direction = jax.jit(jax.grad(scalar)), normal(*x.shape, dtype=np.float64)
        expected = (gradient(x + 1e-6 * direction) - gradient(x - 1e-6 * direction)) / 2e-6
        assert_close(jnp.tensordot(jax.jit(jax.hessian(scalar))(x), direction, x.ndim), expected, tolerance=1e-6)


@pytest.mark.parametrize("name", ["dense", "conv", "lstm"])
def test_the_callers_matmul_precision_reaches_the_gradient(name):
    f, x, *weights = FUNCTIONS[name]

    def precise(*args):
        with jax.default_matmul_precision("highest"):
            return f(*args)

    with jax.default_matmul_precision("default"):
        platform = "cuda" if name == "lstm" else "cpu"  # the native engine always has full precision
        text = jax.jit(with_gradients(precise)).trace(x, *weights).lower(lowering_platforms=(platform,)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line or "stablehlo.convolution" in line]
    assert len(products) >= 3
    assert all("HIGHEST" in line for line in products)


def test_a_gpu_gets_xlas_own_convolution_and_the_cpu_does_not():
    f, x, w = FUNCTIONS["conv/depthwise"]
    traced = jax.jit(with_gradients(f)).trace(x, w)
    counts = [traced.lower(lowering_platforms=(p,)).as_text().count("stablehlo.convolution") for p in ("cpu", "cuda")]
    assert counts[0] == 0
    assert counts[1] >= 3


@pytest.mark.parametrize("name", ["dense", "conv", "lstm", "batch_norm", "resize"])
def test_data_as_users_hold_it(name, tmp_path):
    f, x, *weights = FUNCTIONS[name]
    f = (
        layers.lstm
        if name == "lstm"
        else partial(layers.batch_norm, stats={"mean": [0.0] * 4, "var": [1.0] * 4}, train=True)
        if name == "batch_norm"
        else f
    )
    np.save(tmp_path / "x.npy", x)
    forms = [x.tolist(), x.astype(np.float64), x.astype(">f4"), np.asfortranarray(x), np.load(tmp_path / "x.npy", "r")]
    for form in forms:
        assert_close(f(form, *weights), f(x, *weights), tolerance=0)


def test_modules_take_an_empty_batch():
    for module, x in MODULES:
        y, _ = module.apply(*module.init(KEY, x), x[:0], train=True, key=KEY)
        assert len(y) == 0
