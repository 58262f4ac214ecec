"""Gram operators from what other libraries give: a function of two samples, or a matrix."""

import contextlib
import functools
import inspect
from collections.abc import Callable

import jax
import numpy as np
from numpy.typing import ArrayLike

from ntkspec.backend import programs
from ntkspec.backend.precision import EPS, float64, rounding_of
from ntkspec.boundary import arguments, memory
from ntkspec.boundary.layout import Layout
from ntkspec.domains.points import LENGTH_TOLERANCE
from ntkspec.kernels import probe, tangents
from ntkspec.kernels.gram import Cross, Gram, require_like

GETS = ("ntk", "nngp")
PROBE_POINTS = 8
# Two ways to one entry may differ by the root of the precision, at a square-root end.
AGREEMENT = 32
# Inputs are stretched in steps of this share, to have them rounded anew. A network's kernel is
# smooth in their size, and may hide small steps behind its bias; any other may have kinks nearby.
STRETCH = 4 * EPS
STRETCH_FOR_NETWORKS = 2.0**-20
HUDDLE = 1e-12  # Points that are exactly equal can have an exact value by chance.


class MatrixGram(Gram):
    """A kernel that the user has given as a whole square matrix."""

    must_be_positive = True
    side = 2048

    def __init__(self, matrix: ArrayLike) -> None:
        self.entries = arguments.real_array("the matrix", matrix)
        shape, one_output = self.entries.shape, tuple[int, ...]()
        if len(shape) == 4 and shape[:2] == shape[2:]:
            one_output = shape[1:2] if shape[1] > 1 else ()
            self.entries = self.entries.reshape(shape[0] * shape[1], -1)
        elif len(shape) != 2 or shape[0] != shape[1] or not shape[0]:
            raise ValueError(f"the matrix has shape {shape}: it needs (n, n), or (n, c, n, c)")
        super().__init__("matrix", [Layout(shape[0], one_output)])
        self.rounding = rounding_of(np.asarray(matrix).dtype)
        self._asymmetry = _require_symmetric(self.name, self.entries, self.rounding)

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        return self.entries[rows, columns]

    def towards(self, x: object) -> Cross:
        """`x` is the matrix between the held-out points and these."""
        entries, c = arguments.real_array("the held-out x", x), self.layouts[0].outputs
        wanted = (c, self.points, c) if c > 1 else (self.points,)
        if entries.shape[1:] != wanted:
            raise ValueError(
                f"the held-out x has rows of shape {entries.shape[1:]}: beside a matrix it is the "
                f"kernel between the held-out and the training points, with rows of shape {wanted}"
            )
        flat = entries.reshape(-1, self.size)
        return Cross(len(entries), lambda rows, columns: flat[rows, columns])

    def entry_error(self, weights: np.ndarray) -> float:
        return weights.sum() * self._asymmetry


class FunctionGram(Gram):
    """A neural-tangents `kernel_fn(x1, x2, get)`, or a plain `k(x1, x2)`, on points."""

    def __init__(self, function: Callable[..., ArrayLike], x: ArrayLike, get: str) -> None:
        self.x = arguments.real_array("x", x)
        takes_get, self._second_is_optional = _convention(function, self.x)
        if self.x.ndim < 1 + takes_get or not self.x.size:
            raise ValueError(f"x has shape {self.x.shape}: it needs an input per row")
        if takes_get:
            name, self.get = f"stax {get}", get
            self._function = programs.reusable(lambda a, b: function(a, b, get))
            # Pooling keeps a covariance for every pair of pixels in every pair of images.
            self.side = int(np.clip(2**12 // np.prod(self.x.shape[1:-1]), 4, 512))
        else:
            label = getattr(function, "__name__", type(function).__name__)
            name = "k" if label == "<lambda>" else label
            self._function, self.side = function, 512
        super().__init__(name, [Layout(len(self.x))])
        if self.x.ndim == 2 and self.x.shape[1] > 1:
            lengths = np.linalg.norm(self.x, axis=1, keepdims=True)
            if np.ptp(lengths) < LENGTH_TOLERANCE * lengths.max():
                self.directions = self.x / lengths
        if self.points > self.side and not self._works_in_blocks():
            need = 32 * self.points**2
            memory.require(need, f"{name}, which needs all points at once,", "use fewer")
            self.side = self.points

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        if self.side >= self.points:
            return self._whole[rows, columns]
        return self._evaluate(rows, columns)

    @functools.cached_property
    def _whole(self) -> np.ndarray:
        return self._evaluate(slice(0, self.points), slice(0, self.points))

    def towards(self, x: object) -> Cross:
        new = arguments.real_array("the held-out x", x)
        require_like(new, self.x)
        return Cross(len(new), functools.partial(self._evaluate, new=new))

    def entry_error(self, weights: np.ndarray) -> float:
        few = probe.Probe.of(self.x, most=min(probe.MOST_POINTS, max(self.side, 4)))
        x = self.x[few.indices]
        stretch = np.where((x % 1).any(axis=0), STRETCH, 0)  # Whole numbers may be indices.
        try:
            with np.errstate(all="ignore"):
                errors = self._network_noise(x) if self.get else self._noise(x, stretch)[1]
        except (TypeError, ValueError, LookupError):  # It may know only its own points.
            return 0.0
        return few.norm(np.nan_to_num(errors, posinf=0), weights)

    def _noise(self, x: np.ndarray, stretch: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """The values, and their third differences as x is stretched, which are their rounding."""
        values = np.array(
            [self._call(x * (1 + step * np.asarray(stretch))) for step in range(4)], float
        )
        return values[0], np.abs(np.diff(values, n=3, axis=0)[0])

    def _network_noise(self, x: np.ndarray) -> np.ndarray:
        """A bias can swamp small inputs, whose rounding then never changes. So a huddle of inputs
        of size 1 shows what is lost between equal points, and nearer ones lose in proportion."""
        values, errors = self._noise(x, STRETCH_FOR_NETWORKS)
        scaled = x / (np.abs(x).max() or 1)
        usual, noise = self._noise(scaled.max(axis=0) + HUDDLE * scaled, STRETCH_FOR_NETWORKS)
        lost = np.nanmax(noise / np.abs(usual), initial=EPS)
        roots = np.sqrt(values.diagonal())
        gaps = 1 - np.abs(values) / np.outer(roots, roots)
        return errors + np.abs(values) * lost**2 / np.maximum(gaps, lost)

    def _call(self, a: np.ndarray, b: np.ndarray | None = None) -> np.ndarray:
        """The function's own values, between some points and others or themselves."""
        # Some kernels add their white noise only if they are not given a second sample.
        samples = (
            (a,) if b is None and self._second_is_optional else (a, a.copy() if b is None else b)
        )
        with float64(), jax.numpy_rank_promotion("allow"), tangents.explained():
            values = np.asarray(self._function(*samples))
        if values.shape != (len(a), len(samples[-1])):
            raise ValueError(
                f"the kernel gives the shape {values.shape} for {len(a)} × {len(samples[-1])} "
                "inputs, and must give a number for each pair: end a stax network with Flatten or "
                "GlobalAvgPool, and map a function of two single points with jax.vmap"
            )
        return values

    def _evaluate(self, rows: slice, columns: slice, new: np.ndarray | None = None) -> np.ndarray:
        """A block of the matrix, or of that between `new` points and these."""
        a, b = (self.x if new is None else new)[rows].copy(), self.x[columns].copy()
        is_symmetric = new is None and rows == columns
        values = self._call(a, None if is_symmetric else b)
        self.rounding = max(self.rounding, rounding_of(values.dtype))
        if not np.isfinite(values).all():
            i, j = np.argwhere(~np.isfinite(values))[0]
            raise ValueError(
                f"the kernel is {values[i, j]} between the rows {rows.start + i} and "
                f"{columns.start + j} of x. For a stax network on unit rows, "
                "Kernel.from_stax takes the limit at equal points"
            )
        entries = arguments.real_array("the kernel", values)
        if is_symmetric:
            _require_symmetric(self.name, entries, self.rounding)
        return entries

    def _works_in_blocks(self) -> bool:
        """Whether an entry is the same in any block. It is not if the kernel holds a graph of all
        the points, or takes its bandwidth from the sample that it is given."""
        half = min(PROBE_POINTS, self.side // 2)
        first, second, both = slice(0, half), slice(half, 2 * half), slice(0, self.side)
        with contextlib.suppress(TypeError, ValueError, IndexError):
            together = self._evaluate(both, both)
            gap = np.abs(self._evaluate(first, second) - together[first, second]).max()
            return bool(gap <= AGREEMENT * np.sqrt(self.rounding) * np.abs(together).max())
        return False


def _convention(function: Callable[..., ArrayLike], x: np.ndarray) -> tuple[bool, bool]:
    """Whether a function takes `get` as its third argument, and can do without its second."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # NumPy's own functions may have no signature.
        return False, False
    named = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if len(named) > 2:
        third = named[2]
        is_get = third.name == "get" or (isinstance(third.default, str) and third.default in GETS)
        takes_get = is_get or third.default is third.empty
    else:
        is_open = any(p.kind == p.VAR_POSITIONAL for p in parameters)
        takes_get = is_open and _traces_with_get(function, x)
    return takes_get, not takes_get and len(named) > 1 and named[1].default is None


def _traces_with_get(function: Callable[..., ArrayLike], x: np.ndarray) -> bool:
    """For a wrapper whose signature does not say."""
    try:
        with float64(), jax.numpy_rank_promotion("allow"):
            programs.trace_of(lambda x: function(x, x, "nngp"), x)
    except TypeError:
        return False
    return True


def _require_symmetric(name: str, matrix: np.ndarray, rounding: float) -> float:
    """The largest difference from the transpose, if rounding can explain it."""
    gaps = (np.abs(row - mirrored).max() for row, mirrored in zip(matrix, matrix.T, strict=True))
    defect, scale = float(max(gaps)), max(matrix.max(), -matrix.min())
    if defect > (AGREEMENT * np.sqrt(EPS) + 1000 * rounding) * scale:
        raise ValueError(
            f"the kernel ({name}) is not symmetric: it differs from its transpose by up to "
            f"{defect:.3g}, and its largest entry is {scale:.3g}"
        )
    return defect
