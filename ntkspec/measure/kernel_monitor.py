"""`KernelMonitor`: the tangent kernel along any training loop."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ntkspec.backend.arrays import PyTree
from ntkspec.backend.precision import training_dtype
from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import TrainingWarning, warn
from ntkspec.boundary.layout import Name
from ntkspec.boundary.tables import Table, Tabular
from ntkspec.domains import Sphere, Torus
from ntkspec.domains.box import Box
from ntkspec.linalg.sketch import Snapshot
from ntkspec.measure.kernel_gauge import KernelGauge
from ntkspec.measure.monitor import NO_RECORDS
from ntkspec.models import libraries
from ntkspec.models.model import Filter, Options
from ntkspec.objective import loaders, terms
from ntkspec.objective.hessian import NoCurvatureError
from ntkspec.objective.sampling import SAMPLED_POINTS, Sample
from ntkspec.steering.curvature import CurvatureEstimator
from ntkspec.steering.equalize import equalizer_for
from ntkspec.steering.optimizer import FrozenOptimizer, frozen
from ntkspec.steering.rates import Curvature
from ntkspec.tangents.building import rebuild
from ntkspec.tangents.network import Network
from ntkspec.theory.momentum import dynamics_of


class Look(NamedTuple):
    """One record. `shares` has a number for each term, and `eigenvalues` for each degree."""

    step: int
    top: float
    trace: float
    alignment: float
    drift: float
    rate_over_limit: float
    shares: np.ndarray
    eigenvalues: np.ndarray


class Watched(NamedTuple):
    """What a monitor that comes from a file needs beside its network, to go on.

    Attributes:
        arguments: Those of `KernelMonitor` that are data, `x` and `y` among them.
        code: The names of those that were given and are code.
        offsets: What is subtracted from the outputs.
        first: The kernel of the first record.
    """

    arguments: dict[str, Any]
    code: list[str]
    offsets: np.ndarray | float
    first: Snapshot | None

    @classmethod
    def of(cls, given: dict[str, Any], offsets: np.ndarray | float) -> "Watched":
        """From all of a new monitor's arguments but its network."""
        code = [name for name in ("loss", "learning_rate") if callable(given[name])]
        code += [name for name in ("optimizer", "trainable") if given[name] is not None]
        data = {name: value for name, value in given.items() if name not in code}
        return cls(data, code, offsets, first=None)


class KernelHistory(NamedTuple):
    """All that a file holds of a `KernelMonitor`. One of format 3 has nothing `watched`."""

    name: str
    terms: list[Name]
    degrees: np.ndarray
    looks: list[Look]
    watched: Watched | None


class _Tools(NamedTuple):
    """What a monitor needs to take records, and a file cannot hold."""

    options: Options
    estimator: CurvatureEstimator
    gauge: KernelGauge

    def following(self, networks: list[Network]) -> "_Tools":
        """For those networks. Nothing is compiled again if they compute as the last ones did."""
        sample = self.estimator.sample
        pairs = zip(networks, sample.objective.networks, strict=True)
        if all(new.computes_as(old) for new, old in pairs):
            return self
        objective = sample.objective.with_networks(networks)
        estimator = CurvatureEstimator(dataclasses.replace(sample, objective=objective))
        estimator.offsets = self.estimator.offsets
        return self._replace(estimator=estimator)


class KernelMonitor(Tabular):
    """Follows a network's tangent kernel along any training loop.

    A record costs at most 100 products with the kernel, each that of about two steps on all of `x`,
    so give it a few hundred of your points. Only the first record compiles, unless the model's
    code changes. Up to 2,048 rows
    (points × outputs) it may make the whole kernel; otherwise `alignment` and `drift` are
    estimates, good to a few percent, and nothing of that size is kept.

    Args:
        network: As for `curvature`, and so are `x`, `y` and all the arguments not listed here. For
            a loss of several parts, pass `(params, terms)`. Of a loader, 512 points are watched.
        domain: The `Box`, `Torus` or `Sphere` that `x` are coordinates of, for `eigenvalues`.
        max_degree: The highest of those to follow, if the points resolve it.
        learning_rate: Your loop's, or its optax schedule, for `rate_over_limit`.
        momentum: Your loop's; and likewise `nesterov` and `batch_size`. Leave that out for the full
            batch, or with a loader.
        optimizer: Your PyTorch optimiser; or your optax transformation, whose state each record
            then needs. Its own rate and momentum take the place of those above.

    Example:
        >>> import numpy as np, optax
        >>> model, x = (np.ones(2), lambda p, x: p[0] * p[1] * x), np.array([-1.0, 1.0])
        >>> watch = ns.KernelMonitor(model, x, 3 * x, learning_rate=0.1)
        >>> run = ns.train(model, x, 3 * x, optimizer=optax.sgd(0.1), steps=100,
        ...                callback=watch.record, test_every=50)
        >>> watch.steps, watch.top.round(3), watch.drift.round(3)
        (array([  0,  50, 100]), array([2., 6., 6.]), array([0., 2., 2.]))
    """

    def __init__(
        self,
        network: object,
        x: PyTree,
        y: ArrayLike | None = None,
        *,
        loss: str | Callable[[Any, Any], Any] = "squared",
        weights: ArrayLike | None = None,
        center: bool | None = None,
        domain: Box | Torus | Sphere | None = None,
        max_degree: int | None = None,
        learning_rate: float | Callable[[int], Any] | None = None,
        momentum: float | None = None,
        nesterov: bool = False,
        batch_size: int | None = None,
        optimizer: Any = None,
        width: int | None = None,
        seed: int = 0,
        dtype: DTypeLike | None = None,
        trainable: Filter | None = None,
    ) -> None:
        if not (learning_rate is None or callable(learning_rate)):
            learning_rate = arguments.number("learning_rate", learning_rate)
        rule = dynamics_of(1.0, momentum, nesterov)
        size = None if batch_size is None else arguments.integer("batch_size", batch_size, 1)
        options = Options(width=width, seed=seed, dtype=dtype, trainable=trainable, training=True)
        is_loader = terms.find(x) is None and loaders.is_loader(x, y)
        sample = Sample.of(
            network,
            x,
            y,
            options,
            max_points=SAMPLED_POINTS if is_loader else None,
            batch_size=size if domain is None else None,  # Waves need the points in their order.
            weights=weights,
            loss=loss,
            center=center,
        )
        objective = sample.objective
        self._rate, self._optimizer = learning_rate, optimizer
        self._rule = size or sample.batch_size, momentum, nesterov
        equalizer = None
        if domain is None:
            arguments.refuse("applies with a domain only", max_degree=max_degree)
        elif objective.has_terms or is_loader:
            raise ValueError(
                "domain applies to (network, x, y): for one of some terms, watch (params, function)"
            )
        else:
            equalizer = equalizer_for(objective, domain, x, strength=0, max_degree=max_degree)
        estimator = CurvatureEstimator(sample)
        gauge = KernelGauge(estimator.gram, objective.targets, equalizer)
        self._tools: _Tools | None = _Tools(options, estimator, gauge)
        given = {
            **dict(zip("xy", sample.source or (), strict=False)),
            "loss": objective.recipe.loss,
            "weights": None if weights is None else arguments.real_array("weights", weights),
            "center": objective.recipe.center,
            "domain": domain,
            "max_degree": max_degree,
            "learning_rate": learning_rate,
            "momentum": rule.momentum,
            "nesterov": rule.nesterov,
            "batch_size": size,
            "optimizer": optimizer,
            "width": options.width,
            "seed": options.seed,
            "dtype": None if dtype is None else training_dtype(dtype).name,
            "trainable": trainable,
        }
        self._history = KernelHistory(
            name=objective.network.model.name,
            terms=[layout.term for layout in objective.layouts if layout.term is not None],
            degrees=np.arange(0) if equalizer is None else equalizer.degrees,
            looks=[],
            watched=Watched.of(given, estimator.offsets),
        )

    def record(self, step: int, params: PyTree, adam_state: PyTree = None) -> None:
        """Measures the kernel after that many steps. If that fails, the earlier records stay.

        Args:
            step: The steps taken so far.
            params: The variables as `run.params` has them, or the trained ones alone. In PyTorch,
                the module. A record sees a module as it is then: what is frozen, and its settings.
            adam_state: The state of the optax `optimizer`, or a PyTorch optimiser. With either,
                `top`, `trace`, `term_shares` and `rate_over_limit` are of the preconditioned
                matrix, and NaN before Adam's first step.
        """
        if self._tools is None:
            raise ValueError("a file cannot hold your own code: use ns.load(path, network=...)")
        step = arguments.integer("step", step)
        before = self._tools.estimator.sample.objective.networks
        networks = rebuild(before, libraries.as_it_trains(params), self._tools.options)
        now = networks[0]
        if not all(np.isfinite(np.asarray(leaf)).all() for leaf in now.trained):
            raise ValueError(f"the parameters at step {step} are not finite: the run diverged")
        self._tools = self._tools.following(networks)
        estimator, gauge = self._tools.estimator, self._tools.gauge
        has_optimizer = self._optimizer is not None or adam_state is not None
        optimizer = found = None
        try:
            if has_optimizer:
                optimizer = frozen(self._optimizer, adam_state, params, now)
            if optimizer or not has_optimizer:
                found = estimator.measure(now, optimizer)
        except NoCurvatureError as error:
            if not self._history.looks:
                raise
            warn(f"the record at step {step} has no top or trace: {error}", TrainingWarning)
        top = trace = rate_over_limit = math.nan
        shares = np.full(len(self._history.terms) or 1, np.nan)
        if found is not None:
            top, trace, shares = found.top, found.trace, found.traces / (found.trace or np.nan)
            rate_over_limit = self._rate_over_limit(step, found, optimizer)
        reading = gauge.read(estimator.gram.at(now.trained).with_state(now.fixed))
        self._history.looks.append(
            Look(
                step,
                top,
                trace,
                rate_over_limit=rate_over_limit,
                shares=shares,
                **reading._asdict(),
            )
        )

    def _rate_over_limit(
        self, step: int, found: Curvature, optimizer: FrozenOptimizer | None
    ) -> float:
        batch_size, momentum, nesterov = self._rule
        if batch_size is not None and not self._history.terms:
            # Batches come from more points than the few that are watched.
            found = dataclasses.replace(found, points=np.array([loaders.ENDLESS]))
        if optimizer is not None:
            return optimizer.dynamics.learning_rate / found.max_learning_rate(batch_size)
        rate = self._rate(step) if callable(self._rate) else self._rate
        limit = found.max_learning_rate(batch_size, momentum, nesterov=nesterov)
        return math.nan if rate is None else float(rate) / limit

    def _of_each(self, name: str) -> np.ndarray:
        return np.array([getattr(look, name) for look in self._history.looks], float)

    @property
    def steps(self) -> np.ndarray:
        """Those of the records, in their order. Each series has a value for each."""
        return self._of_each("step").astype(np.int64)

    @property
    def top(self) -> np.ndarray:
        """The largest eigenvalue of the loss's Gauss–Newton matrix, as in `curvature`."""
        return self._of_each("top")

    @property
    def trace(self) -> np.ndarray:
        """That matrix's trace."""
        return self._of_each("trace")

    @property
    def alignment(self) -> np.ndarray:
        """yᵀ K y / (‖K‖ ‖y‖²), with the kernel K and the targets y centred over the points.

        K has a row for each point and output, and takes no weights. It is NaN for constant targets.
        """
        return self._of_each("alignment")

    @property
    def drift(self) -> np.ndarray:
        """‖K − K₀‖ / ‖K₀‖ in Frobenius' norm, where K₀ is the kernel of the first record."""
        return self._of_each("drift")

    @property
    def rate_over_limit(self) -> np.ndarray:
        """The rate over the largest stable one, so that 1 is the edge; NaN without a rate."""
        return self._of_each("rate_over_limit")

    @property
    def term_shares(self) -> dict[Name, np.ndarray]:
        """With terms, each one's share of `trace` by its name, weight included."""
        shares = self._of_each("shares").reshape(-1, len(self._history.terms) or 1)
        return dict(zip(self._history.terms, shares.T, strict=False))

    @property
    def degrees(self) -> np.ndarray:
        """0, 1, …, up to the highest that is followed; empty without a domain."""
        return self._history.degrees

    @property
    def eigenvalues(self) -> np.ndarray:
        """The mean of `gram / n` over each degree's waves and channels, (records, degrees)."""
        return self._of_each("eigenvalues").reshape(len(self._history.looks), len(self.degrees))

    def series(self) -> dict[str, np.ndarray]:
        """Those that have one number in a record, by name, less any that is NaN throughout.

        :meta private:
        """
        named = {
            name: self._of_each(name)
            for name in ("top", "trace", "alignment", "drift", "rate_over_limit")
        }
        named |= {f"share/{name}": shares for name, shares in self.term_shares.items()}
        return {name: v for name, v in named.items() if not (v.size and np.isnan(v).all())}

    def latest(self) -> dict[str, float]:
        """The last record, for a logger.

        Returns:
            A plain dict of its "step", "top", "trace", "alignment", "drift" and "rate_over_limit",
            "share/name" for each term, and "eigenvalue/k" for each degree; less what is NaN.
        """
        if not self._history.looks:
            raise ValueError(NO_RECORDS)
        last = self._history.looks[-1]
        numbers = {name: float(values[-1]) for name, values in self.series().items()}
        numbers |= {f"eigenvalue/{k}": value for k, value in enumerate(last.eigenvalues.tolist())}
        return {"step": last.step} | {k: v for k, v in numbers.items() if not math.isnan(v)}

    def table(self) -> Table:
        count, columns = len(self._history.looks), {"step": self.steps, **self.series()}
        return Table.of_columns(f"Kernel of {self._history.name}, with {count:,} records", columns)

    def saved(self) -> KernelHistory:
        """What a file holds.

        :meta private:
        """
        watched = self._history.watched
        if self._tools is None or watched is None:
            return self._history
        return self._history._replace(watched=watched._replace(first=self._tools.gauge.first))

    @classmethod
    def restored(
        cls, history: KernelHistory, network: Any, code: dict[str, Any]
    ) -> "KernelMonitor":
        """One with a file's records. It takes more if it gets its network and its other `code`.

        :meta private:
        """
        if network is None:
            arguments.refuse("applies only with network=", **code)
            self = cls.__new__(cls)
            self._tools, self._history = None, history
            return self
        if (watched := history.watched) is None:
            raise ValueError("a KernelMonitor of format 3 kept no points: record in a new one")
        if set(code) != set(watched.code):
            wanted = ", ".join(f"{name}=" for name in ("network", *watched.code))
            raise ValueError(f"this KernelMonitor goes on with {wanted} and nothing else")
        given = {"network": network}
        if history.terms:
            if not (isinstance(network, tuple) and len(network) == 2):
                raise ValueError(f"this monitor needs network=(params, terms), for {history.terms}")
            given["network"], given["x"] = network
        self = cls(**given, **watched.arguments, **code)
        assert self._tools is not None
        if self._history.terms != history.terms or not _fits(watched.first, self._tools.estimator):
            raise ValueError(
                "this network has other terms or outputs than the one that was watched"
            )
        self._tools.estimator.offsets = watched.offsets
        self._tools.gauge.go_on_from(watched.first)
        self._history = history
        return self


def _fits(first: Snapshot | None, estimator: CurvatureEstimator) -> bool:
    return first is None or first.size == estimator.gram.size
