import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnet
from fnet.testing import assert_close

from ..support import need_torch, normal, value_and_gradients


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("last", [False, True])
def test_stacked_bidirectional_and_packed(name, last):
    torch = need_torch()
    torch.manual_seed(0)
    rnn, x, lengths = torch.nn.utils.rnn, normal(4, 7, 3), [5, 7, 1, 3]
    theirs = getattr(torch.nn, name)(3, 5, 2, batch_first=True, bidirectional=True).double()
    model = getattr(fnet, name)(5, layers=2, bidirectional=True, last=last)
    params, _ = fnet.load_torch(theirs.state_dict(), model, x)
    y, dy, (d_params, dx) = value_and_gradients(lambda p, x: model.apply(p, {}, x, lengths=lengths)[0], params, x)

    tensor = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    packed, carry = theirs(rnn.pack_padded_sequence(tensor, lengths, batch_first=True, enforce_sorted=False))
    h = carry[0] if name == "LSTM" else carry
    expected = torch.cat([h[-2], h[-1]], -1) if last else rnn.pad_packed_sequence(packed, batch_first=True)[0]
    expected.backward(torch.tensor(np.array(dy)).double())
    assert_close((y, dx), (expected.detach().numpy(), tensor.grad.numpy()))
    names = {"wx": "weight_ih", "wh": "weight_hh", "b": "bias_ih", "bh": "bias_hh"}
    for layer, gradients in d_params.items():
        assert_close(gradients, {key: getattr(theirs, f"{names[key]}_{layer}").grad.numpy().T for key in gradients})


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])
def test_the_first_and_last_carry_and_their_gradients(name):
    torch = need_torch()
    torch.manual_seed(0)
    theirs, x = getattr(torch.nn, name)(3, 5, batch_first=True).double(), normal(4, 7, 3)
    weights = fnet.load_torch(theirs.state_dict(), getattr(fnet, name)(5), x)[0]["l0"]
    start = normal(2 if name == "LSTM" else 1, 4, 5)

    def ours(start):
        _, carry = getattr(fnet.layers, name.lower())(x, weights, tuple(start) if name == "LSTM" else start[0])
        return jnp.stack(jax.tree.leaves(carry))

    carry, d_carry, (d_start,) = value_and_gradients(ours, start)
    tensor = torch.tensor(start, dtype=torch.float64, requires_grad=True)
    _, expected = theirs(torch.tensor(x).double(), tensor.split(1) if name == "LSTM" else tensor)
    expected = torch.cat(expected) if name == "LSTM" else expected
    expected.backward(torch.tensor(np.array(d_carry)).double())
    assert_close((carry, d_start), (expected.detach().numpy(), tensor.grad.numpy()))
