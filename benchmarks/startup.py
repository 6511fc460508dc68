"""ResNet-18 from nothing to the end of its first training step, in a fresh process: tracing and compiling included."""

import resource
import statistics
import subprocess
import sys
import time
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

import fnet

OPTIMIZER = optax.adam(1e-4)
ROUNDS = 3


class FlaxResNet18(nn.Module):
    @nn.compact
    def __call__(self, x: Any) -> Any:
        def normed(x: Any, features: int, kernel: int, stride: int = 1) -> Any:
            y = nn.Conv(features, (kernel, kernel), stride, kernel // 2, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=False, momentum=0.9)(y)

        x = nn.max_pool(nn.relu(normed(x, 64, 7, 2)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for width, stride in zip((64, 64, 128, 128, 256, 256, 512, 512), (1, 1, 2, 1, 2, 1, 2, 1)):
            y = normed(nn.relu(normed(x, width, 3, stride)), width, 3)
            x = nn.relu(y + (normed(x, width, 1, stride) if stride > 1 else x))
        return nn.Dense(10)(x.mean((1, 2)))


def with_fnet(x: Any) -> tuple[Any, Any, Any]:
    model = fnet.models.resnet18(classes=10)
    return *model.init(jax.random.key(0), x), fnet.train_step(
        model, loss=fnet.losses.cross_entropy, optimizer=OPTIMIZER
    )


def with_flax(x: Any, jit_init: bool) -> tuple[Any, Any, Any]:
    model = FlaxResNet18()
    state = (jax.jit(model.init) if jit_init else model.init)(jax.random.key(0), x)

    def step(params: Any, state: Any, opt_state: Any, batch: Any) -> Any:
        def mean_loss(params: Any) -> Any:
            logits, after = model.apply({"params": params, **state}, batch[0], mutable="batch_stats")
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean(), after

        (loss, after), gradients = jax.value_and_grad(mean_loss, has_aux=True)(params)
        updates, opt_state = OPTIMIZER.update(gradients, opt_state, params)
        return optax.apply_updates(params, updates), after, opt_state, loss

    return state.pop("params"), state, step


FORMS = {
    "fnet": with_fnet,
    "Flax": partial(with_flax, jit_init=False),
    "Flax, `init` under `jit`": partial(with_flax, jit_init=True),
}


def first_steps(form: str) -> tuple[float, float, float]:
    """The seconds of `init` and of the first step, and the process's peak MiB after a few more."""
    batch = np.ones((8, 224, 224, 3), np.float32), np.zeros(8, np.int32)
    jax.random.key(0).block_until_ready()  # starts the backend
    start = time.perf_counter()
    params, state, step = FORMS[form](batch[0])
    carried = jax.block_until_ready((params, state, jax.jit(OPTIMIZER.init)(params)))
    step, times = jax.jit(step, donate_argnums=(0, 1, 2)), [time.perf_counter()]
    for _ in range(3):
        carried = jax.block_until_ready(step(*carried, batch)[:3])
        times.append(time.perf_counter())
    return times[0] - start, times[1] - times[0], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    runs: dict[str, list[Any]] = {form: [] for form in FORMS}
    for form in [*FORMS] * ROUNDS:
        output = subprocess.check_output([sys.executable, "-m", "benchmarks.startup", form], text=True)
        runs[form].append([float(value) for value in output.split()])
    print("| ResNet-18, 8x224x224x3 | `init` s | First step s | Both s | Peak MiB |\n|---|--:|--:|--:|--:|")
    for form, rows in runs.items():
        init, step, peak = map(statistics.median, zip(*rows))
        print(f"| {form} | {init:.2f} | {step:.2f} | {init + step:.2f} | {peak:.0f} |")


if __name__ == "__main__":
    print(*first_steps(sys.argv[1])) if sys.argv[1:] else main()
