"""A fully connected network's kernels in closed form, on the real axis and off it."""

import functools
from dataclasses import dataclass
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec.kernels import duals
from ntkspec.kernels.architecture import Architecture
from ntkspec.kernels.duals import Covariance
from ntkspec.kernels.formula import ABOVE, RANGE, Cut, Namespace, Numbers
from ntkspec.kernels.functions import safe_root


@dataclass(frozen=True, kw_only=True)
class Recursion(Architecture):
    """A `Formula` for the NTK or NNGP of a network whose activation has a closed-form dual.

    Attributes:
        activation: "kinked", "erf", "gelu" or "sin".
        negative_slope: Of a kinked activation.
    """

    activation: str
    negative_slope: Numbers

    def _run(
        self,
        z: Numbers,
        below: Numbers,
        above: Numbers,
        xp: Namespace,
        slope: bool,
        square: Numbers = 1,
    ) -> tuple[Numbers, Numbers]:
        """(shift, K or K′ divided by exp(shift)), for inputs with the product z and the squared
        length `square`, given q ∓ c of the first layer."""
        variance = self.first_covariance(xp.ones_like(z, shape=(1,)) * square)
        pair = Covariance(variance, self.first_covariance(z), below, above)
        ntk, shift = self.first_ntk(z), 0.0
        c_slope = ntk_slope = self.w_var
        for layer, dense in enumerate(self.later_layers, start=1):
            if self.activation == "kinked":
                m = duals.kinked(self.negative_slope, pair, xp)
            elif self.activation == "sin" and layer == self.depth and slope:
                shift = np.abs(pair.c.real) - pair.q.real
                m = duals.sin(pair, xp, shift)
            else:
                m = getattr(duals, self.activation)(pair, xp)
            linear = dense.unbiased()
            if slope:
                moment_slope = m.slope * c_slope
                passed_on = m.slope * ntk_slope + ntk * m.curvature() * c_slope
                ntk_slope = linear.ntk(ntk_slope, moment_slope, passed_on)
                c_slope = linear.covariance(c_slope, moment_slope)
            ntk = dense.ntk(ntk, m.c, m.slope * ntk)
            q, c = dense.covariance(pair.q, m.q), dense.covariance(pair.c, m.c)
            pair = Covariance(q, c, linear.covariance(pair.below, m.below), q + c)
        return shift, self.chosen(c_slope, ntk_slope) if slope else self.chosen(pair.c, ntk)

    def _at(self, z: Numbers, xp: Namespace, slope: bool) -> tuple[Numbers, Numbers]:
        return self._run(z, self.w_var * (1 - z), self.w_var * (1 + z) + 2 * self.b_var, xp, slope)

    def value(self, t: Numbers, xp: Namespace = np) -> Numbers:
        return self._at(t, xp, slope=False)[1]

    def at_equal_rows(self, squares: np.ndarray) -> np.ndarray:
        """K(x, x), for rows with these squared lengths."""
        variances = self.first_covariance(squares)
        return self._run(squares, 0 * squares, 2 * variances, np, slope=False, square=squares)[1]

    def log_slope(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # K′ and not K: in a deep ordered network, a constant swamps the rest of K.
        shift, slope = self._at(z, np, slope=True)
        return np.broadcast_to(shift, z.shape), slope

    def cuts(self) -> list[Cut]:
        # A (leaky) ReLU's dual maps the upper half-plane into itself, and abs's does so in z².
        # So later layers add no singularity nearby to the first one's, where c = ±q.
        if self.activation != "kinked":
            return []
        log_start = float(np.log1p(2 * self.b_var / self.w_var))
        cuts = [Cut(1, 0.0, functools.partial(self._jump, 1))]
        if log_start < np.log(1.6):
            cuts.append(Cut(-1, log_start, functools.partial(self._jump, -1), self._clearance()))
        return cuts

    def _clearance(self) -> float:
        """1 + the second layer's correlation, where the first one's is −1.

        It is small if layers are near the identity. Their branch points then lie just beyond the
        first one's, and just across its cut.
        """
        w, b, slope = self.w_var, self.b_var, self.negative_slope
        variance = self.hidden.covariance(w + b, (w + b) * (1 + slope**2) / 2)
        return ((w + b) * w * (1 - slope) ** 2 / 2 + 2 * b) / variance if self.depth > 1 else np.inf

    def _jump(self, sign: int, u: np.ndarray) -> np.ndarray:
        start = 1 if sign > 0 else -1 - 2 * self.b_var / self.w_var
        near = -self.w_var * abs(start) * (u + ABOVE)
        far = 2 * (self.w_var + self.b_var) - near
        gaps = (near, far) if sign > 0 else (far, near)
        return self._run(start * (1 + u + ABOVE), *gaps, np, slope=False)[1].imag

    @functools.cached_property
    def _ends(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            ends = self.value(np.array([-1.0, 1.0]))
        if not 1 / RANGE < ends[1] < RANGE:
            raise ValueError(
                f"the kernel leaves the range of float64 over {self.depth} layers: "
                "lower the depth, or bring w_std nearer to the value that keeps the variance"
            )
        return ends

    def ends(self) -> np.ndarray:
        """K(−1) and K(1), which neural-tangents gets right to only 7 digits under jit."""
        return self._ends

    def traced_ends(self) -> jax.Array:
        """The same for traced variances, in which neural-tangents' gradient is wrong there."""

        def polyval(terms: list[float], v: jax.Array) -> jax.Array:
            return jnp.polyval(jnp.asarray(terms), v)

        # A gap that is zero stays zero whatever the variances, and so has no gradient.
        xp = SimpleNamespace(**{**vars(jnp), "sqrt": safe_root, "polyval": polyval})
        return self.value(jnp.array([-1.0, 1.0]), xp)
