"""A GPU against the CPU. Without one, a second CPU device stands in, so that these tests keep working."""

import jax
import jax.numpy as jnp
import pytest

from fnet import layers
from fnet.testing import assert_close

from ..layers.catalogue import FUNCTIONS, with_gradients
from ..support import run_python


def on_both(f, *args):
    """The results on the last default device, then on the first CPU."""
    call = jax.jit(f)
    return [jax.device_get(call(*jax.device_put(args, d))) for d in (jax.devices()[-1], jax.devices("cpu")[0])]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name):
    f, *args = FUNCTIONS[name]
    assert_close(*on_both(with_gradients(f), *args), tolerance=1e-4)


@pytest.mark.parametrize("sampling", ["center", "corners", "top_left"])
def test_nearest_picks_the_same_pixels(sampling):
    pixels = jnp.arange(97 * 131).reshape(1, 97, 131, 1)
    sizes = [(33, 262), (194, 40), (291, 131)]
    actual, expected = on_both(
        lambda x: [layers.resize(x, s, method="nearest", sampling=sampling) for s in sizes], pixels
    )
    assert_close(actual, expected, tolerance=0)


RUN = """
import sys, numpy as np, optax, fnet
ids = np.random.default_rng(0).integers(0, 9, (256, 40))
model = fnet.Sequential(
    fnet.Embed(9, 32), fnet.Conv(32, 3), fnet.BatchNorm(), fnet.Dropout(0.1), fnet.MaxPool(2), fnet.GRU(9, last=True)
)
options = dict(loss=fnet.losses.cross_entropy, optimizer=optax.adam(1e-2), batch_size=64, progress=False)
run = fnet.fit(model, (ids, ids[:, 0]), epochs=int(sys.argv[1]), checkpoint_dir=sys.argv[2], **options)
import hashlib, jax
print(hashlib.sha256(b"".join(np.asarray(a).tobytes() for a in jax.tree.leaves((run.params, run.state)))).hexdigest())
"""


def test_a_run_that_another_process_resumes_ends_with_the_same_bits(tmp_path):
    """The embedding's gradient is a scatter, which a GPU would sum in any order."""
    whole, half, resumed = (run_python("-c", RUN, epochs, tmp_path / name) for epochs, name in ("2a", "1b", "2b"))
    assert whole == resumed != half
