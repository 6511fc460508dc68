"""Results as Markdown tables."""

import functools
import itertools
import statistics
from collections.abc import Iterable

from . import harness
from .harness import Case, Program

JAX_PEERS = ("flax", "equinox", "optax", "scan")
GPU_ENGINES = ("fused", "cudnn")


def figures(case: Case, best: dict[str, Program]) -> dict[str, float]:
    """Milliseconds by library, then ratios in which more is better for fnet, then what fnet and Flax need."""
    row = {f"{library} ms": program.milliseconds for library, program in best.items()}
    ours = next(iter(best.values()))
    if peers := [best[name].milliseconds for name in JAX_PEERS if name in best]:
        row["vs JAX"] = min(peers) / ours.milliseconds
        if "fit" in best:
            row["fit vs JAX"] = min(peers) / best["fit"].milliseconds
    for peer in ("torch", "onnxruntime", "torch.compile"):
        if peer in best:
            row[f"vs {peer}"] = best[peer].milliseconds / ours.milliseconds
    for engine, peer in itertools.product(GPU_ENGINES, ("flax", "torch")):
        if engine in best and peer in best:
            row[f"{engine} vs {peer}"] = best[peer].milliseconds / best[engine].milliseconds
    if case.flops:
        row["of ceiling"] = 1e3 * case.flops / ours.milliseconds / _peak_flops(case.dtype)
    if (flax := best.get("flax")) and flax.compile_seconds and ours.compile_seconds:
        row |= {"compile s": ours.compile_seconds, "flax compile s": flax.compile_seconds}
        row |= {"temp MB": (ours.temporary_bytes or 0) / 1e6, "flax temp MB": (flax.temporary_bytes or 0) / 1e6}
    return row


_peak_flops = functools.cache(harness.peak_flops)


def print_table(cases: Iterable[Case], seconds: float) -> None:
    rows: list[dict[str, float]] = []
    without_gru: list[float] = []  # PyTorch's GRU is slow on a CPU, which would flatter us
    for case in cases:
        row = figures(case, harness.run(case, seconds))
        if not rows or list(row) != list(rows[-1]):
            print(f"\n| case | {' | '.join(row)} |\n|---|{'--:|' * len(row)}")
        rows.append(row)
        without_gru += [row["vs torch"]] if "vs torch" in row and "GRU" not in case.name else []
        print(
            f"| {case.name} | {' | '.join(f'{v:.0f}' if v >= 100 else f'{v:.3g}' for v in row.values())} |", flush=True
        )
    print()
    for name in dict.fromkeys(name for row in rows for name in row if "vs " in name):
        ratios = without_gru if name == "vs torch" else [row[name] for row in rows if name in row]
        if len(ratios) > 1:
            mean, median = statistics.geometric_mean(ratios), statistics.median(ratios)
            print(f"{name}: geometric mean {mean:.2f}, median {median:.2f}, least {min(ratios):.2f}")
