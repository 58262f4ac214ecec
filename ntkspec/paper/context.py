"""What every experiment is given, and the few things that several of them share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import ntkspec as ns
from ntkspec.boundary import storage
from ntkspec.plot import canvas

Settings = dict[str, Any]
Numbers = dict[str, Any]

# By homogeneity, weights this large make a target of size 1 as lazy as a tiny one.
LAZY_W_STD = 100.0


@dataclass(frozen=True)
class Context:
    """The seed, the folder for an experiment's unfinished work, and the devices to spread over."""

    seed: int
    checkpoints: Path
    devices: Sequence[jax.Device] | None = None

    def descend(
        self, network: object, x: np.ndarray, y: np.ndarray, rate: float, **options: Any
    ) -> ns.Run:
        """`ns.train` from its seed, under plain gradient descent."""
        return ns.train(network, x, y, optimizer=optax.sgd(rate), seed=self.seed, **options)

    def each_seed(self, settings: Settings, run: Callable[[int], Numbers]) -> list[Numbers]:
        """The numbers of `settings["repeats"]` seeds. Each is saved at once, and not run again."""
        found = []
        for seed in range(self.seed, self.seed + settings["repeats"]):
            path = self.checkpoints / f"seed-{seed}.json"
            saved = storage.read_json(path, "repeat") if path.exists() else None
            if saved is not None and saved.get("settings") != storage.plain(settings):
                raise FileExistsError(
                    f"{path} was saved under other settings: choose another --out, or pass "
                    "--overwrite"
                )
            numbers = storage.plain(run(seed)) if saved is None else saved["numbers"]
            if saved is None and jax.process_index() == 0:
                storage.write_json(path, "repeat", {"settings": settings, "numbers": numbers})
            found.append(numbers)
        return found


def on_circle(angles: np.ndarray) -> np.ndarray:
    """Unit vectors at these angles."""
    return np.stack([np.cos(angles), np.sin(angles)], axis=1)


def angle_axis(ax: canvas.Axes) -> None:
    """Ticks from −π to π."""
    ax.set_xticks(np.linspace(-np.pi, np.pi, 5), ["−π", "−π/2", "0", "π/2", "π"])


def draw_shares(ax: canvas.Axes, curves: Numbers, labels: Iterable[str], theory: str) -> None:
    """The "measured" shares of some targets against the "steps", and the "predicted" dashed."""
    for i, (label, curve) in enumerate(zip(labels, np.transpose(curves["measured"]), strict=True)):
        ax.semilogx(curves["steps"], curve, f"C{i}", label=label)
    ax.plot(curves["steps"], curves["predicted"], "k--", linewidth=0.8)
    canvas.finish(ax, f"step t   (dashed: {theory})", "share of the target left")


def log_slope(x: np.ndarray, y: np.ndarray) -> float:
    """The exponent p of y ≈ c x^p, by least squares on the logarithms of two vectors."""
    return float(np.polyfit(np.log(x), np.log(y), 1)[0])


def settled(curves: np.ndarray, level: float) -> list[int | None]:
    """For each column, the step from which it stays within `level`; None if it ends above."""
    above = np.abs(curves) > level
    return [None if column[-1] else int(np.flatnonzero(column)[-1]) + 1 for column in above.T]


def probed_residuals(
    sample: ns.SampleSpectrum, y: np.ndarray, probes: np.ndarray, left: np.ndarray
) -> np.ndarray:
    """What `Run.projections` should be, given the share `left` of each eigenvector at each step."""
    vectors = sample.eigenvectors
    return (left * (y @ vectors)) @ (probes @ vectors).T / len(y)
