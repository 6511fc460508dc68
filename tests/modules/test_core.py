import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnet
from fnet.layers import relu
from fnet.testing import assert_close

from ..support import KEY, normal, run_python

X = normal(4, 3)


def module_of(forward):
    return type("Custom", (fnet.Module,), {"forward": lambda self, scope, x: forward(scope, x)})()


def test_parameters_are_named_dicts_and_the_output_is_the_formula():
    model = fnet.Sequential(fnet.Dense(5), relu, head=fnet.Dense(2, bias=False))
    params, state = model.init(KEY, X)
    assert jax.tree.map(jnp.shape, params) == {"0": {"w": (3, 5), "b": (5,)}, "head": {"w": (5, 2)}}
    p = jax.device_get(params)
    assert_close(model.apply(params, state, X), (np.maximum(X @ p["0"]["w"] + p["0"]["b"], 0) @ p["head"]["w"], {}))


def test_combinators():
    def double(x):
        return 2 * x

    model = fnet.Sequential(fnet.Residual(double, shortcut=jnp.negative), fnet.Parallel(double, jnp.abs))
    assert_close(model.apply({}, {}, X.tolist())[0], (2 * X, np.abs(X)))
    assert_close(fnet.Parallel(double, double, merge=sum).apply({}, {}, X)[0], 4 * X)
    assert_close(fnet.Sequential(lambda x: x["a"] + x["b"]).apply({}, {}, {"a": X, "b": X})[0], 2 * X)


def test_order_comes_from_the_model_not_from_sorted_keys():
    model = fnet.Sequential(*(fnet.Dense(size) for size in range(1, 13)))
    assert jax.jit(model.apply)(*model.init(KEY, X), X)[0].shape == (4, 12)


def test_sharing_is_by_name_only():
    dense = fnet.Dense(3)
    params, _ = fnet.Sequential(dense, dense).init(KEY, X)
    assert not np.allclose(params["0"]["w"], params["1"]["w"])
    twice = module_of(lambda scope, x: scope("d", dense, scope("d", dense, x)))
    assert list(twice.init(KEY, X)[0]) == ["d"]


def test_tied_embeddings_get_both_gradients():
    model = module_of(lambda scope, ids: scope("embed", fnet.Embed(4, 2), ids) @ scope.params_of("embed")["table"].T)
    params, _ = model.init(KEY, [1, 2])
    gradient = jax.grad(lambda p: model.apply(p, {}, [1, 2])[0].sum())(params)
    expected = jax.grad(lambda table: (table[1:3] @ table.T).sum())(params["embed"]["table"])
    assert_close(gradient, {"embed": {"table": expected}})


def test_equality_tells_types_apart_and_sees_through_initialisers():
    class Times(fnet.Module):
        factor: float

        def forward(self, scope, x):
            return x * self.factor

    apply = jax.jit(lambda model, x: model.apply({}, {}, x)[0])
    assert [apply(Times(factor), np.int32(1)).dtype for factor in (2, 2.0)] == [np.int32, np.float32]
    for make in (jax.nn.initializers.normal, jax.nn.initializers.constant, jax.nn.initializers.orthogonal):
        a, b, c = (fnet.Dense(2, w_init=make(scale)) for scale in (0.1, 0.1, 0.2))
        assert (a, hash(a)) == (b, hash(b))
        assert a != c
    assert {fnet.MaxPool([2, 2])} == {fnet.MaxPool((2, 2))}
    with pytest.raises(dataclasses.FrozenInstanceError):
        fnet.Dense(2).features = 3
    with pytest.raises(ValueError, match="holds none"):
        Times(np.ones(2))


def test_repr_leaves_out_defaults():
    model = fnet.Sequential(fnet.Conv(8, 3, stride=2), relu, head=fnet.Dense(2))
    assert repr(model) == "Sequential(Conv(features=8, kernel=3, stride=2), relu, head=Dense(features=2))"


def test_initial_values_are_stable_across_processes_and_neighbours():
    program = (
        "import fnet, jax; print(fnet.Sequential(a=fnet.Dense(1)).init(jax.random.key(0), [[1.0]])[0]['a']['w'].item())"
    )
    params, _ = fnet.Sequential(first=fnet.Dense(1), a=fnet.Dense(1)).init(KEY, [[1.0]])
    assert float(run_python("-c", program)) == params["a"]["w"].item()


@pytest.mark.parametrize(
    ("module", "fan_in"),
    [(fnet.Dense(64), 16), (fnet.Conv(64, 3, groups=2), 24), (fnet.ConvTranspose(64, 3), 192), (fnet.LSTM(25), 25)],
)
def test_default_initialisers_have_pytorchs_scale(module, fan_in):
    for leaf in jax.tree.leaves(module.init(KEY, normal(1, 4, 16))[0]):
        assert 0.9 < np.abs(leaf).max() * fan_in**0.5 <= 1


def test_state_moves_only_in_training_and_never_in_place():
    model = fnet.BatchNorm()
    params, state = model.init(KEY, X + 5, train=True)
    assert_close(state, {"mean": np.zeros(3), "var": np.ones(3)})
    assert_close(model.apply(params, state, X, train=False)[1], state)
    assert_close(model.apply(params, state, X, train=True)[1]["mean"], 0.1 * X.mean(0))
    assert not state["mean"].any()


def test_each_dropout_call_draws_its_own_mask():
    model = module_of(lambda scope, x: [scope(name, fnet.Dropout(0.5), x) for name in "aab"])
    masks, _ = model.apply({}, {}, np.ones(64), train=True, key=KEY)
    assert len({mask.tobytes() for mask in masks}) == 3
    assert_close(model.apply({}, {}, X, train=False)[0], [X] * 3)


def test_remat_changes_nothing_but_what_is_stored():
    inner = fnet.Sequential(fnet.Conv(4, 3, stride=2), fnet.BatchNorm(), fnet.Dropout(0.5), jnp.tanh)
    x, results = normal(2, 6, 3), []
    for body in (inner, fnet.Remat(inner)):
        model = fnet.Sequential(body, fnet.GlobalAvgPool())
        params, state = model.init(KEY, x)

        def loss(params, model=model, state=state):
            y, state = model.apply(params, state, x, train=True, key=KEY, lengths=[6, 3])
            return y.sum(), state

        results.append(jax.jit(jax.value_and_grad(loss, has_aux=True))(params))
        results[-1][1]["0"]["0"].pop("b")  # zero but for rounding
        assert ("checkpoint" in (text := str(jax.make_jaxpr(loss)(params))) or "remat" in text) == (body is not inner)
    assert_close(*results)


def test_freeze():
    model = fnet.Sequential(
        stem=fnet.Sequential(fnet.Dense(3), fnet.BatchNorm(), fnet.Dropout(0.5)), head=fnet.Dense(1)
    )
    params, state = model.init(KEY, X)
    frozen = fnet.freeze(model, "stem")
    assert_close(frozen.init(KEY, X), (params, state), tolerance=0)
    assert_close(frozen.apply(params, state, X, train=True), model.apply(params, state, X, train=False))
    gradients = jax.grad(lambda p: frozen.apply(p, state, X, train=True)[0].sum())(params)
    assert not any(leaf.any() for leaf in jax.tree.leaves(gradients["stem"]))
    assert gradients["head"]["w"].any()
    with pytest.raises(ValueError, match="no part named 'stme'"):
        fnet.freeze(model, "stme").init(KEY, X)


INNER = {
    "scan": lambda f, x: jax.lax.scan(lambda _, row: (None, f(row[None])), None, x)[1],
    "cond": lambda f, x: jax.lax.cond(x.sum() > 0, f, f, x),
    "checkpoint": lambda f, x: jax.checkpoint(f)(x),
    "vmap": lambda f, x: jax.vmap(f)(x[None]),
}


@pytest.mark.parametrize("transformation", INNER)
@pytest.mark.parametrize("child", [fnet.Dropout(0.5), fnet.BatchNorm(), fnet.Dense(3)], ids=repr)
def test_writes_and_keys_inside_a_transformation_raise(transformation, child):
    model = module_of(lambda scope, x: INNER[transformation](lambda x: scope("child", child, x), x))
    with pytest.raises(ValueError, match=r"inside scan, cond.*one a step"):
        model.apply(*fnet.Sequential(child=child).init(KEY, X), X, train=True, key=KEY)
        model.init(KEY, X)


def test_reading_parameters_inside_a_scan_works():
    def forward(scope, x):
        x = scope("d", fnet.Dense(3), x)
        return jax.lax.scan(lambda x, _: (scope("d", fnet.Dense(3), x), None), x, length=2)[0]

    params, _ = module_of(forward).init(KEY, X)
    thrice = fnet.Sequential(*[fnet.Dense(3)] * 3).apply(dict.fromkeys("012", params["d"]), {}, X)
    assert_close(module_of(forward).apply(params, {}, X), thrice)


def test_errors_name_the_layer_and_the_cause():
    model = fnet.Sequential(block=fnet.Sequential(fnet.Dense(2), fnet.Dropout(0.5)))
    params, state = model.init(KEY, X)
    for message, arguments in {
        r"'block.1'.*train=True or train=False": {},
        r"'block.1'.*pass key=": {"train": True},
        r"'block.0.w' has shape \(3, 2\), but this input needs \(5, 2\)": {"x": normal(4, 5)},
        r"no entry 'block.0.w'": {"params": {}},
        r"'block.0'.*floating": {"x": np.ones((4, 3), int)},
        r"no layer used lengths": {"x": normal(1, 2, 3), "train": False, "lengths": [1]},
        r"\['lenghts'\]": {"lenghts": [1]},
    }.items():
        with pytest.raises(ValueError, match=message):
            model.apply(**{"params": params, "state": state, "x": X, **arguments})
    with pytest.raises(ValueError, match="static_argnames='train'"):
        jax.jit(model.apply)(params, state, X, train=False)
    with pytest.raises(ValueError, match=r"write Flatten\(...\)"):
        fnet.Sequential(fnet.Flatten)
    with pytest.raises(ValueError, match=r"body gives shape \(4, 1\)"):
        fnet.Residual(fnet.Dense(1)).init(KEY, X)


def test_a_second_call_without_jit_compiles_nothing(caplog):
    model = fnet.Sequential(
        *(fnet.Conv(4, 3), fnet.BatchNorm(), fnet.MaxPool(2), fnet.Flatten()),
        *(fnet.Dense(5), fnet.layers.relu, fnet.Dense(2)),
    )
    x = jnp.ones((2, 6, 6, 3))
    params, state = model.init(KEY, x)
    gradient = jax.grad(lambda params: model.apply(params, state, x, train=True)[0].sum())
    with jax.log_compiles():
        gradient(params)
        assert "Compiling" in caplog.text
        caplog.clear()
        gradient(params)
    assert "Compiling" not in caplog.text
