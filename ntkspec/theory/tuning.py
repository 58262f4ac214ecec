"""Fourier features that make a band of frequencies quick to learn."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import ArrayLike

from ntkspec.backend.arrays import PyTree
from ntkspec.backend.precision import float64
from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import listed
from ntkspec.networks.fourier_features import FourierFeatures
from ntkspec.networks.mlp import MLP
from ntkspec.networks.two_layer import TwoLayerReLU
from ntkspec.spectral import fourier
from ntkspec.spectral.traceable import project

SHARPNESS = 50.0  # of the smooth maximum and minimum, per unit of log λ


def tune_features(
    network: MLP | TwoLayerReLU,
    band: ArrayLike,
    *,
    frequencies: ArrayLike | None = None,
    steps: int = 300,
) -> FourierFeatures:
    """Tunes the features' amplitudes so that the slowest frequency of a band is learnt soonest.

    At any fixed share of the largest stable rate, that time grows as λ_max / min λ_k over the
    band. Adam lowers this ratio through `project`, starting from equal amplitudes.

    Args:
        network: The network behind the features.
        band: The integer frequencies to learn: numbers on `Torus(1)`, or pairs on `Torus(2)`.
        frequencies: The features' own; by default, those of the band.
        steps: Adam's steps.

    Returns:
        The `FourierFeatures`, with `amplitudes` of shape (features,), at the lowest ratio met.

    Example:
        >>> net = ns.tune_features(ns.TwoLayerReLU(), band=range(1, 9))
        >>> s = ns.spectrum(net.ntk, ns.Torus(1), max_degree=8)
        >>> bool(s.eigenvalues[1:].max() < 1.05 * s.eigenvalues[1:].min())
        True
    """
    start = FourierFeatures(network, band if frequencies is None else frequencies)
    domain, b = start.domain, start.frequencies
    wanted = domain.checked_frequencies(band, "band")
    steps = arguments.integer("steps", steps, 1, 10**6)
    top = int(max(np.abs(wanted).max(), np.abs(b).max()))
    degrees = domain.degrees(top)
    rows = {tuple(k): i for i, k in enumerate(degrees.reshape(len(degrees), -1))}
    chosen = np.array([rows[tuple(k if domain.d == 2 else abs(k))] for k in wanted])
    unreachable = fourier.null(start.ntk.encoding, network.ntk.profile().powers, degrees[chosen])
    if unreachable.any():
        raise ValueError(
            f"no amplitudes let these features reach {listed(degrees[chosen][unreachable])}: "
            "add those frequencies"
        )
    optimizer = optax.adam(optax.cosine_decay_schedule(0.1, steps))

    def slowness(logs: jax.Array) -> tuple[jax.Array, jax.Array]:
        values = project(FourierFeatures(network, b, jnp.exp(logs)).ntk, domain, top)
        sharp = SHARPNESS * jnp.log(jnp.maximum(values, 1e-30))
        smooth = jax.nn.logsumexp(sharp) + jax.nn.logsumexp(-sharp[chosen])
        return smooth / SHARPNESS, sharp.max() - sharp[chosen].min()

    def step(carry: PyTree, _: None) -> tuple[PyTree, PyTree]:
        logs, state = carry
        grads, ratio = jax.grad(slowness, has_aux=True)(logs)
        updates, state = optimizer.update(grads, state)
        return (optax.apply_updates(logs, updates), state), (logs, ratio)

    with float64():
        logs = jnp.zeros(len(b))
        _, (path, ratios) = jax.lax.scan(step, (logs, optimizer.init(logs)), length=steps)
    amplitudes = np.exp(np.asarray(path)[np.argmin(np.asarray(ratios))])
    return FourierFeatures(network, b, amplitudes / np.linalg.norm(amplitudes))
