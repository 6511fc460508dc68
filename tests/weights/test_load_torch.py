import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import fnet
from fnet import Conv, Dense, Flatten, Sequential
from fnet.layers import relu
from fnet.testing import assert_close

from ..support import KEY, need_torch, normal

IMAGE, SEQUENCE = normal(2, 6, 5, 4), normal(2, 5, 4)


class TwoHeads(fnet.Module):
    """Flattens by its own reshape, and joins the result to other features."""

    def forward(self, scope, x):
        y = scope("conv", Conv(3, 3), x)
        return scope("fc", Dense(2), jnp.concatenate([x.mean((1, 2)), relu(y.reshape(len(y), -1))], -1))


class Decoder(fnet.Module):
    transposes: bool

    def forward(self, scope, x):
        y = scope("0", Dense(12), x)
        y = y.reshape(-1, 3, 2, 2).transpose(0, 2, 3, 1) if self.transposes else y.reshape(-1, 2, 2, 3)
        return scope("2", fnet.ConvTranspose(1, 2), y)


def cases(torch):
    """Our model, theirs, the input, and whether theirs takes and gives channels first."""
    nn = torch.nn

    class Lambda(nn.Module):
        def __init__(self, f, **children):
            super().__init__()
            self.f = f
            for name, child in children.items():
                self.add_module(name, child)

        def forward(self, x):
            return self.f(self, x)

    return {
        "flatten, then norm and dense": (
            Sequential(
                Conv(6, (3, 1), groups=2),
                fnet.BatchNorm(),
                fnet.PReLU(per_channel=True),
                fnet.MaxPool(2),
                Flatten(),
                fnet.Dropout(0.5),
                fnet.BatchNorm(),
                relu,
                Dense(36),
                Dense(2),
            ),
            nn.Sequential(
                nn.Conv2d(4, 6, (3, 1), padding=(1, 0), groups=2),
                nn.BatchNorm2d(6),
                nn.PReLU(6),
                nn.MaxPool2d(2),
                nn.Flatten(),
                nn.Dropout(),
                nn.BatchNorm1d(36),
                nn.ReLU(),
                nn.Linear(36, 36),
                nn.Linear(36, 2),
            ),
            IMAGE,
            True,
        ),
        "flattened pixels": (
            Sequential(Flatten(), Dense(2)),
            nn.Sequential(nn.Flatten(), nn.Linear(120, 2)),
            IMAGE,
            True,
        ),
        "flattened 1-D convolution": (
            Sequential(fnet.ConvTranspose(6, 3, stride=2, groups=2), fnet.GroupNorm(3), Flatten(), Dense(2)),
            nn.Sequential(nn.ConvTranspose1d(4, 6, 3, 2, groups=2), nn.GroupNorm(3, 6), nn.Flatten(), nn.Linear(66, 2)),
            SEQUENCE,
            True,
        ),
        "flattened sequence": (
            Sequential(fnet.Embed(5, 3), fnet.LayerNorm(), fnet.RMSNorm(), fnet.PReLU(), Flatten(), Dense(2)),
            nn.Sequential(
                nn.Embedding(5, 3), nn.LayerNorm(3), nn.RMSNorm(3, 1e-5), nn.PReLU(), nn.Flatten(), nn.Linear(9, 2)
            ),
            np.array([[0, 4, 2], [1, 1, 3]]),
            False,
        ),
        "own reshape": (
            TwoHeads(),
            Lambda(
                lambda m, x: m.fc(torch.cat([x.mean((2, 3)), m.conv(x).flatten(1).relu()], 1)),
                conv=nn.Conv2d(4, 3, 3, padding=1),
                fc=nn.Linear(94, 2),
            ),
            IMAGE,
            True,
        ),
        "decoder": (
            Decoder(True),
            nn.Sequential(nn.Linear(3, 12), nn.Unflatten(1, (3, 2, 2)), nn.ConvTranspose2d(3, 1, 2)),
            normal(2, 3),
            True,
        ),
        "attention": (
            Sequential(mix=fnet.Remat(fnet.MultiHeadAttention(2))),
            Lambda(lambda m, x: m.mix(x, x, x)[0], mix=nn.MultiheadAttention(4, 2, batch_first=True)),
            SEQUENCE,
            False,
        ),
    }


@pytest.mark.parametrize(
    "name",
    [
        "flatten, then norm and dense",
        "flattened pixels",
        "flattened 1-D convolution",
        "flattened sequence",
        "own reshape",
        "decoder",
        "attention",
    ],
)
def test_outputs_match(name):
    torch = need_torch()
    torch.manual_seed(0)
    ours, theirs, x, channels_first = cases(torch)[name]
    for key, tensor in theirs.eval().state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2) if key.endswith("_var") else tensor.normal_(0, 0.5)
    expected = theirs(torch.tensor(x).movedim(-1, 1)).movedim(1, -1) if channels_first else theirs(torch.tensor(x))
    y, _ = ours.apply(*fnet.load_torch(theirs.state_dict(), ours, x), x, train=False)
    assert_close(y, expected.detach().numpy(), tolerance=1e-4)


def entries(**shapes):
    return {name.replace("_", "."): normal(*shape) for name, shape in shapes.items()}


MODEL, X = Sequential(body=Dense(4), fc=Dense(2)), normal(1, 3)
WEIGHTS = entries(body_weight=(4, 3), body_bias=(4,), fc_weight=(2, 4), fc_bias=(2,))


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_a_half_precision_file_with_a_module_prefix(tmp_path, dtype):
    safetensors.numpy.save_file({f"module.{name}": a.astype(dtype) for name, a in WEIGHTS.items()}, tmp_path / "w")
    params, _ = fnet.load_torch(tmp_path / "w", MODEL, X)
    assert params["fc"]["w"].dtype == np.float32
    assert_close(params["fc"]["w"], WEIGHTS["fc.weight"].astype(dtype).T, tolerance=0)


def test_one_error_lists_every_fault():
    wrong = entries(body_weight=(4, 3), fc_weight=(9, 4), fc_bias=(2,), extra_bias=(1,))
    message = (
        r"(?s)missing: body.bias \(4,\).*fc.weight has shape \(9, 4\), but the model needs \(2, 4\).*unused: extra.bias"
    )
    with pytest.raises(ValueError, match=message):
        fnet.load_torch(wrong, MODEL, X)


def test_skip_and_rename():
    source = entries(features_0_weight=(4, 3), features_0_bias=(4,), fc_weight=(9, 4), fc_bias=(9,))
    for rename in ({"features.0": "body"}, lambda name: name.replace("features.0", "body")):
        params, _ = fnet.load_torch(source, MODEL, X, skip="fc", rename=rename, key=KEY)
        assert_close(params["body"]["w"], source["features.0.weight"].T, tolerance=0)
        assert_close(params["fc"], MODEL.init(KEY, X)[0]["fc"], tolerance=0)


def test_an_order_that_cannot_be_told_is_refused():
    source = entries(**{"0_weight": (12, 3), "0_bias": (12,), "2_weight": (3, 1, 2, 2), "2_bias": (1,)})
    with pytest.raises(ValueError, match="cannot tell the order in which '2' reads"):
        fnet.load_torch(source, Decoder(False), X)
