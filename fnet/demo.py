"""`fnet demo`: two models trained on data that is already on the machine."""

import math
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fnet

STEPS = 64
TEXT_EPOCHS = 6
DIGIT_EPOCHS = 30
BATCH_SIZE = 32


def manual_text() -> tuple[str, str]:
    """Python's reference manual as a training text and a held-out one, which share no paragraph."""
    from pydoc_data.topics import topics

    paragraphs = (" ".join(part.split()) for _, topic in sorted(topics.items()) for part in topic.split("\n\n"))
    unique = [paragraph for paragraph in dict.fromkeys(paragraphs) if paragraph]
    return "\n".join(p for index, p in enumerate(unique) if index % 10), "\n".join(unique[::10])


def character_model(vocabulary: int) -> fnet.Module:
    return fnet.Sequential(fnet.Embed(vocabulary, 32), fnet.LSTM(256), fnet.Dropout(0.1), fnet.Dense(vocabulary))


def digit_model() -> fnet.Module:
    def block(features: int) -> fnet.Module:
        return fnet.Sequential(fnet.Conv(features, 3, bias=False), fnet.BatchNorm(), fnet.layers.relu, fnet.MaxPool(2))

    return fnet.Sequential(block(32), block(64), fnet.Flatten(), fnet.Dropout(0.25), fnet.Dense(10))


def as_streams(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and next characters, cut so that each row of a batch continues that row of the batch before."""
    size = (len(ids) - 1) // (BATCH_SIZE * STEPS) * BATCH_SIZE * STEPS
    x, y = (
        ids[start : start + size].reshape(BATCH_SIZE, -1, STEPS).swapaxes(0, 1).reshape(-1, STEPS) for start in (0, 1)
    )
    return x, y


def sample(model: fnet.Module, run: fnet.Run, prompt: np.ndarray, length: int, temperature: float = 0.6) -> np.ndarray:
    def write(carried: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        logits, carry = carried
        chosen = jax.random.categorical(key, logits[:, -1:] / temperature)
        logits, _, carry = model.stream(run.params, run.state, carry, chosen, train=False)
        return (logits, carry), chosen[0, 0]

    logits, _, carry = model.stream(run.params, run.state, model.zero_carry(prompt[None]), prompt[None], train=False)
    return np.asarray(jax.lax.scan(write, (logits[:, -1:], carry), jax.random.split(jax.random.key(0), length))[1])


def timed_fit(model: fnet.Module, data: Any, epochs: int, rate: float, **options: Any) -> tuple[fnet.Run, float]:
    """The run, and its examples a second after the first epoch, which includes compiling."""
    ends: list[float] = []
    steps = epochs * math.ceil(len(data[0]) / BATCH_SIZE)
    run = fnet.fit(
        model,
        data,
        loss=fnet.losses.cross_entropy,
        optimizer=optax.adamw(optax.cosine_onecycle_schedule(steps, rate, pct_start=0.1), weight_decay=0.1),
        epochs=epochs,
        batch_size=BATCH_SIZE,
        callback=lambda _: ends.append(time.perf_counter()),
        **options,
    )
    return run, len(data[0]) * (epochs - 1) / (ends[-1] - ends[0])


def train_on_text() -> float:
    training, held_out = manual_text()
    alphabet = sorted(set(training + held_out))

    def encode(text: str) -> np.ndarray:
        return np.searchsorted(alphabet, list(text))

    print(f"\nA character LSTM on {len(training):,} characters of Python's reference manual")
    model = character_model(len(alphabet))
    run, rows_per_second = timed_fit(model, as_streams(encode(training)), TEXT_EPOCHS, 1e-2, stateful=True)
    ids = encode(held_out)[None]
    scores = fnet.evaluate(model, run.params, run.state, (ids[:, :-1], ids[:, 1:]), loss=fnet.losses.cross_entropy)
    bits = scores["loss"] / math.log(2)
    print(f"throughput: {rows_per_second * STEPS:,.0f} characters/s\nheld-out text: {bits:.3f} bits per character")
    prompt = "The "
    print(f"sample: {prompt}{''.join(alphabet[index] for index in sample(model, run, encode(prompt), 300))}")
    return bits


def train_on_digits() -> float:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images, labels = digits.images[..., None] / 16, digits.target
    held_out, training = np.split(np.random.default_rng(0).permutation(len(labels)), [len(labels) // 5])
    print(f"\nA CNN on {len(training):,} handwritten digits (Alpaydin and Kaynak, through scikit-learn)")
    model = digit_model()
    run, images_per_second = timed_fit(model, (images[training], labels[training]), DIGIT_EPOCHS, 5e-3)
    logits = fnet.predict(model, run.params, run.state, images[held_out])
    accuracy = float(jnp.mean(fnet.losses.accuracy(logits, labels[held_out])))
    print(f"throughput: {images_per_second:,.0f} images/s\nheld-out digits: {accuracy:.1%} accuracy")
    return accuracy


def main() -> None:
    fnet.tune_cpu()
    print(f"device: {jax.device_count()} x {jax.devices()[0].device_kind}, JAX {jax.__version__}")
    train_on_text()
    train_on_digits()
