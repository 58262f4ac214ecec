"""The kernels of a fully connected network, from a stack of neural-tangents' layers."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec.backend.arrays import Array, PyTree, Scalar
from ntkspec.backend.precision import EPS, float64, is_traced
from ntkspec.domains.points import cosines, directions_of
from ntkspec.kernels import functions, hermite, numerical, piecewise, tangents
from ntkspec.kernels.activations import Activation
from ntkspec.kernels.architecture import Architecture
from ntkspec.kernels.formula import ALL_POWERS, EVEN_POWERS, ODD_POWERS, Powers
from ntkspec.kernels.mehler import Expansion
from ntkspec.kernels.profile import Profile
from ntkspec.kernels.recursion import Recursion
from ntkspec.kernels.tangents import stax

BLOCK_SIZES = (2048, 2**17)
ROWS_PROBED = 16  # the longest ones, on which a numerical activation's error is measured
ROUNDING = 1e-14  # of a numerical activation's kernel, as a share of K(1)
JOLT = 2 * piecewise.AT_END_WITHIN * EPS


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stack:
    """One kernel of an `MLP`. It is compiled for the static fields, and not for the numbers.

    Attributes:
        activation: φ.
        depth: The number of hidden layers.
        residual: Whether the layers between the first and the read-out are skipped over.
        zero_bias: Whether the biases start at zero.
        get: "ntk" or "nngp".
        w_std: The weights' scale.
        b_std: The biases' scale.
        negative_slope: Of a kinked activation.
        jolt: The share by which each layer's covariances are lowered, to see what rounding does.
    """

    activation: Activation = field(metadata={"static": True})
    depth: int = field(metadata={"static": True})
    residual: bool = field(metadata={"static": True})
    zero_bias: bool = field(metadata={"static": True})
    get: str = field(metadata={"static": True})
    w_std: Scalar
    b_std: Scalar
    negative_slope: Scalar
    jolt: Scalar = 0.0

    def profile(self, name: str) -> Profile:
        """The kernel on a sphere, with its formula if the activation has a closed-form dual."""
        if self.get == "ntk" and not self.activation.has_ntk:
            raise ValueError(
                f"{name} is infinite: at a kink the activation is as steep as √z, or steeper"
            )
        traced = is_traced(self.w_std, self.b_std, self.negative_slope)
        formula, is_numerical = self._formula(), self.activation.layer is None
        ends = None
        if self.jolt:
            formula = None  # It would give the exact values at the ends.
        elif formula is not None and self.activation.dual == "kinked":
            ends = formula.traced_ends if traced else formula.ends
        return Profile(
            name=name,
            function=self.at_cosines,
            block_sizes=BLOCK_SIZES,
            ends=ends,
            formula=None if traced else formula,
            expansion=None if traced else self._expansion(),
            powers=ALL_POWERS if traced else self._powers(),
            positive=True,
            uncertainty=self._uncertainty if is_numerical else None,
            any_rows=self,
            get=self.get,
            jolted=self._jolted,
        )

    def at_cosines(self, t: Array, tables: numerical.Tabulated | None = None) -> jax.Array:
        """The kernel on a sphere, with other `tables` than its own if they are given."""
        if tables is None and self.activation.layer is None:
            tables = self._tabulation().tables(jnp.result_type(t))
        return self.activation.compiled(_at_cosines)(self, t, tables)

    @property
    def _architecture(self) -> Architecture:
        return Architecture(
            depth=self.depth,
            w_var=self.w_std**2,
            b_var=0.0 if self.zero_bias else self.b_std**2,
            b_gain=self.b_std**2,
            residual=self.residual,
            get=self.get,
        )

    def _tabulation(self) -> numerical.Tabulation:
        return numerical.Tabulation.of(self.activation, self._architecture)

    def _jolted(self, jolt: float) -> Profile:
        return dataclasses.replace(self, jolt=jolt).profile("MLP")

    @property
    def is_homogeneous(self) -> bool:
        """Whether the rows' lengths only scale the sphere's kernel."""
        return self.activation.dual == "kinked" and not np.asarray(self.b_std)

    def _formula(self) -> Recursion | None:
        if self.activation.dual is None:
            return None
        return Recursion(
            activation=self.activation.dual,
            negative_slope=self.negative_slope,
            **vars(self._architecture),
        )

    def _expansion(self) -> Expansion | None:
        if self.activation.hermite is None:
            return None
        return Expansion(hermite=self.activation.hermite, **vars(self._architecture))

    def _powers(self) -> Powers:
        """A bias mixes the parities; without one, they follow from the activation's symmetry."""
        if self.b_std > 0 and (self.get == "ntk" or not self.zero_bias):
            return ALL_POWERS
        powers = self.activation.powers
        kept = powers == ODD_POWERS or (powers == EVEN_POWERS and not self.residual)
        return powers if kept or self.depth == 1 else ALL_POWERS

    def _uncertainty(self, t: np.ndarray) -> np.ndarray:
        """A bound on the error of a kernel whose activation is integrated numerically."""
        both = np.concatenate([t.ravel(), np.abs(t).ravel(), [1.0]])

        def values(stack: Stack, tables: numerical.Tabulated | None = None) -> np.ndarray:
            function = functools.partial(stack.at_cosines, tables=tables)
            with float64():
                return functions.in_blocks(function, both, BLOCK_SIZES)

        fine, spread = values(self), np.zeros(len(both))
        for margin, tables in self._tabulation().rough_tables():
            spread += margin * np.abs(values(self, tables) - fine)
        if self.activation.kinks:  # They can make the kernel's slope infinite at the ends.
            spread += np.abs(values(dataclasses.replace(self, jolt=JOLT)) - fine)
        # The terms left out may cancel at a negative cosine, but not at its mirror image.
        return spread[:-1].reshape(2, *t.shape).max(axis=0) + ROUNDING * abs(fine[-1])

    def traced(self, x1: Array, x2: Array) -> jax.Array:
        """The kernel between rows of any length, in JAX's current precision."""
        return self.activation.compiled(_between_rows)(self, jnp.asarray(x1), jnp.asarray(x2))

    def values(self, x1: np.ndarray, x2: np.ndarray) -> np.ndarray:
        """The same in float64, with all its digits at a kinked activation's square-root ends."""
        formula = self._formula() if self.activation.dual == "kinked" else None
        if self.is_homogeneous:
            a, b = (np.linalg.norm(x, axis=1, keepdims=True) for x in (x1, x2))
            t = cosines(directions_of(x1), directions_of(x2))
            return a * self.profile("MLP").values(t) * b.T
        with float64():
            values = np.array(self.traced(_padded(x1), _padded(x2)))[: len(x1), : len(x2)]
        if formula is not None:
            _, kinds = np.unique(np.vstack([x1, x2]), axis=0, return_inverse=True)
            squares = (x1**2).sum(axis=1)
            i, j = np.nonzero((kinds[: len(x1), None] == kinds[len(x1) :]) & (squares > 0)[:, None])
            values[i, j] = formula.at_equal_rows(squares[i])
        return values

    def error(self, x: np.ndarray) -> float:
        """What a numerical activation's two resolutions differ by, on the longest rows."""
        if self.activation.layer is not None:
            return 0.0
        longest = _padded(x[np.argsort(np.linalg.norm(x, axis=1))[-ROWS_PROBED:]])
        with float64():
            fine, rough = (
                np.asarray(self.activation.compiled(_between_rows)(self, longest, longest, how))
                for how in (hermite.FINE_ON_ROWS, hermite.ROUGH_ON_ROWS)
            )
        return float(2 * np.abs(fine - rough).max())


def _padded(x: np.ndarray) -> np.ndarray:
    """Rows, repeated up to a power of two, so that few shapes are compiled."""
    size = max(ROWS_PROBED, 1 << (len(x) - 1).bit_length())
    return np.pad(x, ((0, size - len(x)), (0, 0)), mode="edge")


@jax.jit
def _at_cosines(stack: Stack, t: jax.Array, tables: numerical.Tabulated | None) -> jax.Array:
    """The kernel at the cosines `t`."""
    with tangents.trusted():
        inputs = tangents.at_cosines(stax.Identity()[2], t, None)
        # Only the products move with t. At ±1 the points' coordinates cannot show that.
        inputs = inputs.replace(cov2=jax.lax.stop_gradient(inputs.cov2))
        return _through_layers(stack, inputs, 2, numerical.layer, tables)[0]


@jax.jit
def _between_rows(
    stack: Stack, x1: jax.Array, x2: jax.Array, how: hermite.Resolution = hermite.FINE_ON_ROWS
) -> jax.Array:
    """The kernel between rows of any length."""
    with tangents.trusted():
        inputs = stax.Identity()[2](x1, x2, None)
        layer = functools.partial(hermite.layer_on_rows, stack.activation.function)
        in_each_layer = jax.tree.map(lambda number: jnp.full(stack.depth, number), how)
        return _through_layers(stack, inputs, x1.shape[1], layer, in_each_layer)


def _through_layers(
    stack: Stack,
    inputs: tangents.Covariances,
    input_dim: int,
    numerical_layer: Callable[[PyTree], tangents.Layer],
    by_layer: PyTree,
) -> jax.Array:
    """The network's kernel, from the inputs' own covariances.

    Where the activation has no layer, `numerical_layer` makes one from each row of `by_layer`.
    """
    stack, by_layer = jax.tree.map(lambda v: jnp.asarray(v, inputs.nngp.dtype), (stack, by_layer))

    def dense(scale: Scalar) -> tangents.Layer:
        if not stack.zero_bias:
            return stax.Dense(1, scale, stack.b_std)
        # Only the standard parameterisation has a bias that starts at zero and is trained.
        bias = stax.serial(
            stax.Dense(1, 0.0, None),
            stax.Dense(1, 0.0, 0.0, parameterization="standard"),
            stax.Dense(1, stack.b_std, None),
        )
        return tangents.summed(stax.Dense(1, scale, None), bias)

    def activated(of_layer: PyTree) -> tangents.Layer:
        make = stack.activation.layer
        phi = make(stack.negative_slope) if make else numerical_layer(of_layer)
        return stax.serial(phi, dense(stack.w_std))

    # neural-tangents divides the inputs' products by their dimension, and `MLP` does not.
    first = dense(stack.w_std * input_dim**0.5)[2](inputs)
    names = ("nngp", "ntk", "cov1", "cov2")

    def covariances(arrays: dict[str, jax.Array]) -> tangents.Covariances:
        return first.replace(**{**arrays, "nngp": arrays["nngp"] * (1 - stack.jolt)})

    def deeper(arrays: dict[str, jax.Array], of_layer: PyTree) -> tuple[dict[str, jax.Array], None]:
        block = activated(of_layer)
        if stack.residual:
            block = tangents.summed(stax.Identity(), block)
        result = block[2](covariances(arrays))
        return {name: getattr(result, name) for name in names}, None

    start = {name: getattr(first, name) for name in names}
    hidden, last = (jax.tree.map(lambda rows, i=i: rows[i], by_layer) for i in (slice(-1), -1))
    arrays, _ = jax.lax.scan(deeper, start, hidden, length=stack.depth - 1)
    return getattr(activated(last)[2](covariances(arrays)), stack.get)
