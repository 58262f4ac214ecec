"""What every experiment is given, and the few things that several of them share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

import ntkspec as ns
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


def on_circle(angles: np.ndarray) -> np.ndarray:
    """Unit vectors at these angles."""
    return np.stack([np.cos(angles), np.sin(angles)], axis=1)


def angle_axis(ax: canvas.Axes) -> None:
    """Ticks from −π to π."""
    ax.set_xticks(np.linspace(-np.pi, np.pi, 5), ["−π", "−π/2", "0", "π/2", "π"])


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
