"""What a GPU would be given to run. None is needed."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import fnet
from fnet import layers
from fnet.training.placement import COMPILER_OPTIONS

from ..layers.catalogue import FUNCTIONS, with_gradients
from ..support import KEY, needs_pallas, normal, recurrent_weights

CPU_TRICKS = ("optimization_barrier", "inlineable", "is_finite")


def lowered(f, *args, platform="cuda"):
    return jax.jit(f).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def kernel_count(f, *args):
    return lowered(f, *args).count("custom_call @mosaic_gpu")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_layer_takes_a_cpu_trick_to_a_gpu(name):
    f, *args = FUNCTIONS[name]
    text = lowered(with_gradients(f), *args)
    assert [trick for trick in (*CPU_TRICKS, "mosaic_gpu", "dnn_rnn") if trick in text] == []


def test_one_trace_of_a_large_model_serves_both_platforms():
    model = fnet.Sequential(
        *(fnet.Conv(8, 3), fnet.BatchNorm(), fnet.MaxPool(2), fnet.Flatten()),
        *(fnet.Dense(300), layers.relu, fnet.Dense(10)),
    )
    x = normal(64, 32, 32, 3)
    params, state = jax.eval_shape(model.init, KEY, x)
    gradient = jax.grad(lambda params, state: model.apply(params, state, x, train=True)[0].sum())
    traced = jax.jit(gradient).trace(params, state)
    cpu, cuda = (traced.lower(lowering_platforms=(platform,)).as_text() for platform in ("cpu", "cuda"))
    assert [(trick in cpu, trick in cuda) for trick in CPU_TRICKS] == [(True, False)] * len(CPU_TRICKS)


def test_xla_knows_the_options_that_make_a_gpu_repeatable():
    assert jax.jit(jnp.negative, compiler_options=COMPILER_OPTIONS["gpu"])(1.0) == -1


@needs_pallas
@pytest.mark.parametrize(
    ("cell", "hidden", "dtype", "precision", "kernels"),
    [
        ("lstm", 128, "bfloat16", None, 2),
        ("lstm", 50, "float32", None, 2),
        ("gru", 128, "float16", "highest", 2),
        ("lstm", 129, "bfloat16", None, 0),
        ("gru", 65, "float32", None, 0),
        ("lstm", 50, "float32", "highest", 0),
    ],
)
def test_the_fused_engine_is_one_launch_each_way_within_its_limits(cell, hidden, dtype, precision, kernels):
    def f(x, weights):
        sides = {"cont": x[..., 0] > -1, "lengths": 5 + (x[:, 0, 0] > 0)} if hidden == 128 else {}
        return getattr(layers, cell)(x, weights, engine="fused", **sides)

    with jax.default_matmul_precision(precision):
        x = jnp.asarray(normal(20, 7, 3), dtype)
        assert kernel_count(with_gradients(f), x, recurrent_weights(cell, 3, hidden)) == kernels


@needs_pallas
def test_the_fused_engine_lowers_under_vmap_and_shard_map():
    x, weights = jnp.ones((4, 3, 2), jnp.bfloat16), recurrent_weights("gru", 2, 8)
    f = partial(layers.gru, engine="fused")
    assert kernel_count(with_gradients(jax.vmap(f, (0, None))), x[None], weights) == 2
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Auto,), devices=jax.devices("cpu"))
    split = jax.shard_map(f, mesh=mesh, in_specs=(P("batch"), P()), out_specs=P("batch"))
    assert kernel_count(with_gradients(split), x, weights) == 2


@needs_pallas
def test_the_fused_engine_refuses_other_platforms():
    with pytest.raises(ValueError, match="'fused' needs an NVIDIA GPU"):
        lowered(partial(layers.lstm, engine="fused"), normal(2, 3, 4), recurrent_weights("lstm", 4, 5), platform="cpu")
