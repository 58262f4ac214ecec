"""`forecast`: training and held-out losses from the tangent kernel, without training."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from scipy import linalg
from tqdm import tqdm

from ntkspec.backend import hardware, placement
from ntkspec.backend.arrays import PyTree
from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import progress_bar
from ntkspec.kernels.products import GramProducts, Products
from ntkspec.networks import inputs, libraries
from ntkspec.networks.building import build
from ntkspec.networks.linearised import Linearised, frozen_adam
from ntkspec.networks.model import Options
from ntkspec.networks.trainable import Filter
from ntkspec.spectral.lanczos import Lanczos, Rows, extreme_eigenvalues
from ntkspec.spectral.operators import gram_of
from ntkspec.spectral.sample import NEGATIVE_ABOVE
from ntkspec.theory.forecast_result import MOST_PRODUCTS, Forecast, RealNetwork
from ntkspec.theory.forecast_rule import Rule
from ntkspec.theory.krylov import ROUNDINGS, Krylov

ADAM_MOMENTUM = 0.9
FIRST_CHECK, CHECK_GROWTH = 8, 1.1  # The error is looked at after this many products, and so on.


def forecast(
    network: object,
    x: PyTree,
    y: ArrayLike,
    *,
    steps: int,
    learning_rate: float | None = None,
    momentum: float | None = None,
    nesterov: bool = False,
    test: tuple[PyTree, ArrayLike] | None = None,
    weights: ArrayLike | None = None,
    center: bool = True,
    loss: str = "squared",
    reduction: str = "mean",
    batch_size: int | None = None,
    width: int | None = None,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    trainable: Filter | None = None,
    get: str = "ntk",
    adam_state: PyTree = None,
    b2: float = 0.999,
    eps: float = 1e-8,
    rtol: float = 1e-3,
    devices: Sequence[jax.Device] | None = None,
    progress: bool | None = None,
) -> Forecast:
    """The losses that `train` would give under `optax.sgd(learning_rate, momentum, nesterov)`.

    They are those of the network's linearisation in its parameters, under the squared loss on the
    full batch. The cost is about √steps products with the tangent kernel, each that of a few steps,
    and no matrix of the network's is formed. Arguments that are not listed are those of `train`.

    The loss is ½ mean((y − f)²), summed over the outputs. In a loop whose loss lacks the ½, halve
    every rate. With `center=False`, the forecast is that of a plain optax loop from
    `model.init(jax.random.key(seed), x)`.

    Args:
        network: A finite network, as for `train`; or a kernel, as for `sample_spectrum`, such as
            `MLP(3).ntk` for infinite width. For a matrix, `x` is None, and the held-out `x` is the
            matrix between the held-out points and the training points.
        x: The inputs.
        y: The targets. A kernel with one output takes any number of columns, each by itself.
        steps: The last step.
        learning_rate: By default, half of the largest stable one.
        momentum: From 0, the default, to less than 1. With `adam_state` it is Adam's `b1`, and 0.9
            by default.
        nesterov: Whether the momentum is Nesterov's.
        center: Whether the initial outputs are subtracted, as `train` does by default. Pass False
            for your own loop, and to go on from a trained model. Momentum starts from rest.
        loss: Only "squared".
        batch_size: Only the full batch.
        get: "ntk" or "nngp", for a `kernel_fn`.
        adam_state: The optax state of Adam after some real steps. Its preconditioner is frozen,
            which makes a rough forecast of Adam.
        b2: That Adam's own, which its state does not hold.
        eps: Likewise.
        rtol: Products are made until the solver's error is this share of each loss, or of 1e-9 of
            the first loss if that is more.
        devices: Devices to split the points over, such as `jax.devices()`.

    Returns:
        The `Forecast`, with the best step and the largest stable rate. Its `steps`, `losses` and
        `test_losses` have one shape, with about 100 entries.

    Raises:
        ValueError: If the rate is unstable, with the limit.

    Warns:
        TrainingWarning: From which step the real network is far from its linearisation.

    Example:
        >>> circle = ns.Sphere(1)
        >>> x, x_test = circle.sample(40), circle.sample(200, seed=1)
        >>> noisy = circle.harmonic(2, x) + circle.harmonic(15, x)
        >>> f = ns.forecast(ns.MLP(2).ntk, x, noisy, steps=100_000,
        ...                 test=(x_test, circle.harmonic(2, x_test)))
        >>> f.best_step < 1000, bool(f.test_losses[-1] > 2 * f.test_losses.min())
        (True, True)
    """
    try:
        arguments.choice("loss", loss, ("squared",))
    except ValueError:
        raise ValueError(
            f"loss={loss!r}: a forecast is for loss='squared', which is ½ mean((y − f)²), and "
            "under which labels become one-hot"
        ) from None
    is_sum = arguments.choice("reduction", reduction, ("mean", "sum")) == "sum"
    is_adam, center = adam_state is not None, arguments.flag("center", center)
    rule = Rule(
        learning_rate=1.0 if learning_rate is None else learning_rate,
        momentum=ADAM_MOMENTUM * is_adam if momentum is None else momentum,
        nesterov=nesterov,
        steps=steps,
        rtol=rtol,
        scale=1,
        test_scale=1,
        is_adam=is_adam,
    )
    x_test, y_test = inputs.held_out(test) or (None, None)
    options = Options(width=width, seed=seed, dtype=dtype, trainable=trainable)
    mesh = None if devices is None else placement.mesh_of(devices)
    placing = contextlib.nullcontext() if mesh is None else placement.own_placement()

    with (
        placing,
        hardware.on_one_of(devices),
        progress_bar(None, "forecast", " products", progress) as bar,
    ):
        products: Products
        if (model := libraries.find(network)) is not None:
            finite, rows = build(model, x, options, inputs.count_targets(y))
            others = None if x_test is None else finite.read(x_test, "the held-out x")
            preconditioner = frozen_adam(finite, adam_state, b2, eps) if is_adam else None
            products = Linearised(finite, rows, others, preconditioner, mesh)
        elif is_adam or not center:
            raise ValueError("adam_state and center=False need a finite network, and not a kernel")
        else:
            gram = gram_of(network, x, get, options)
            products = GramProducts(gram, None if x_test is None else gram.towards(x_test), mesh)
        if (
            batch_size is not None
            and arguments.integer("batch_size", batch_size, 1) < products.points
        ):
            raise ValueError("a forecast is for the full batch: leave out batch_size")

        problem = _Problem.of(products, y, y_test, weights, center)
        if is_sum:
            rule = dataclasses.replace(rule, scale=products.points, test_scale=products.held_out)
        largest = problem.largest_eigenvalue(bar)
        if learning_rate is None and largest > 0:
            rule = dataclasses.replace(rule, learning_rate=rule.limit(largest) / 2)
        rule.require_stable(largest)
        krylov, basis = problem.solve(rule, largest, bar)

        real = None
        if isinstance(products, Linearised):
            real = RealNetwork(products, basis, problem.root, problem.initial_outputs)
        return Forecast.of(products.name, rule, krylov, is_kernel=real is None, real=real)


class _Problem(NamedTuple):
    """Checked arrays. Those of the training points have the shape (points, outputs).

    Attributes:
        products: The kernel.
        root: √w, as a column.
        initial_outputs: The network's, whether or not they are subtracted; zeros for a kernel.
        residual: What there is to learn.
        test_offsets: The held-out outputs at step 0.
        test_targets: Theirs, in the same shape.
    """

    products: Products
    root: np.ndarray
    initial_outputs: np.ndarray
    residual: np.ndarray
    test_offsets: np.ndarray
    test_targets: np.ndarray

    @classmethod
    def of(
        cls, products: Products, y: object, y_test: object, weights: object, center: bool
    ) -> "_Problem":
        n, shape = products.points, products.output_shape
        if not isinstance(products, Linearised):
            shape = shape or arguments.columns_of("y", y)
        targets = arguments.targets("y", y, n, shape).reshape(n, -1)
        test_targets = np.zeros((0, *shape))
        if products.held_out:
            test_targets = arguments.targets("the held-out y", y_test, products.held_out, shape)
        own, others = 0 * targets, 0 * test_targets
        if isinstance(products, Linearised):
            own, others = products.initial_outputs()
            if not (np.isfinite(own).all() and np.isfinite(others).all()):
                raise ValueError(
                    "the network's outputs are not finite at its start, as happens with a token "
                    "beyond its embedding"
                )
        return cls(
            products=products,
            root=np.sqrt(arguments.sample_weights(weights, n))[:, None],
            initial_outputs=own,
            residual=targets if center else targets - own,
            test_offsets=0 * test_targets if center else others.reshape(test_targets.shape),
            test_targets=test_targets,
        )

    def _times(self, vector: np.ndarray, bar: tqdm, pushed: Rows | None = None) -> np.ndarray:
        """H · vector. `pushed` gets the same at the held-out points."""
        values = self.root * vector.reshape(self.residual.shape)
        own, others = self.products.times(values, held_out=pushed is not None)
        if not (np.isfinite(own).all() and (others is None or np.isfinite(others).all())):
            raise ValueError(f"the gradient of {self.products.name} is not finite at some point")
        if pushed is not None:
            pushed.append(np.zeros(0) if others is None else others.ravel())
        bar.update()
        return (self.root * own).ravel()

    def largest_eigenvalue(self, bar: tqdm) -> float:
        """From a random start, since the target may miss the top eigenvector."""
        lowest, largest = extreme_eigenvalues(
            lambda vector: self._times(vector, bar), self.residual.size, self.products.rounding
        )
        self._require_positive(lowest, largest)
        return max(largest, 0.0)

    def _require_positive(self, lowest: float, largest: float) -> None:
        noise = max(NEGATIVE_ABOVE, ROUNDINGS * self.products.rounding) * abs(largest)
        if lowest < -noise and lowest < -2 * self.products.entry_error(self.root.ravel() ** 2):
            raise ValueError(
                f"{self.products.name} is not positive definite on these points, so descent "
                f"diverges: gram / n has an eigenvalue of {lowest:.3g} or less, and its largest "
                f"is {largest:.3g}"
            )

    def solve(self, rule: Rule, largest: float, bar: tqdm) -> tuple[Krylov, Rows]:
        """Makes products until the rule's curves have converged. Gives the directions too."""
        start, pushed = (self.root * self.residual).ravel(), Rows(self.test_targets.size)
        norm = float(linalg.norm(start))
        lanczos = Lanczos(
            lambda vector: self._times(vector, bar, pushed),
            start / norm if norm else np.eye(1, start.size)[0],
            self.products.rounding,
        )
        entry_error, wanted = self.products.entry_error(self.root.ravel() ** 2), FIRST_CHECK
        while True:
            while lanczos.products < wanted and not lanczos.is_exhausted:
                lanczos.step()
            values, _ = lanczos.tridiagonal.eigenpairs()
            self._require_positive(values[0], largest)
            # The training loss alone is cheap to check, so the held-out points wait for it.
            krylov = Krylov(
                diagonal=lanczos.tridiagonal.diagonal,
                links=lanczos.tridiagonal.links,
                norm=norm,
                largest=max(largest, float(values[-1])),
                rounding=self.products.rounding,
                entry_error=entry_error,
                pushed=np.zeros((pushed.count, *self.test_targets[:0].shape)),
                test_offsets=self.test_offsets[:0],
                test_targets=self.test_targets[:0],
            )
            rule.require_stable(krylov.largest)
            step, is_last = rule.first_unmet(krylov), lanczos.products == MOST_PRODUCTS
            if (step is None or is_last) and self.test_targets.size:
                krylov = dataclasses.replace(
                    krylov,
                    pushed=pushed.matrix().reshape(pushed.count, *self.test_targets.shape),
                    test_offsets=self.test_offsets,
                    test_targets=self.test_targets,
                )
                step = rule.first_unmet(krylov)
            if step is None or is_last:
                return krylov, lanczos.basis
            bar.set_postfix_str(f"good before step {step:,}")
            wanted = min(math.ceil(CHECK_GROWTH * wanted) + 1, MOST_PRODUCTS)
