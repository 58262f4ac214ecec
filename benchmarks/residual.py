"""What the exponent of the paper's residual networks depends on. It takes about three core-hours.

Run it as `python -m benchmarks.residual [NAME ...]`, where a name selects the variants that
contain it. It is no part of the suite. Finished seeds are kept in `results/residual`.
"""

import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import ntkspec as ns
from ntkspec.boundary.tables import Table
from ntkspec.paper import convergence
from ntkspec.paper.context import Context, Numbers

FOLDER = Path("results/residual")
DEPTH = 10
RULES = (0.5, 0.1, 0.05)  # Shares of mean(y²). The last is that of the paper's deep networks.
DEEP_RATE = 0.1  # The other deep rows' rate, which diverges here unless it is reached slowly.
RISING_STEPS = 1000
AMBIENT = 30
CAP, FLOW_CAP = 2_000_000, 1e10
WHOLE_RANGE = (8, 11, 16, 22, 30)


@dataclass(frozen=True)
class Variant:
    """One way to run a row.

    Attributes:
        row: Its name in `convergence.ROWS`.
        n: The number of points.
        degrees: The targets' frequencies.
        width: The units per hidden layer.
        repeats: The seeds.
        share: The rate, as a share of the stability limit at the start.
        rises: Whether the rate then rises to `DEEP_RATE`. A step counts by its rate's share of
            that, since the rise would otherwise add the same steps to every degree.
        scale: The factor on the first layer's initial weights and biases.
        embedded: Whether the points lie in a random subspace of `AMBIENT` dimensions.
    """

    row: str
    n: int
    degrees: tuple[int, ...]
    width: int = 32
    repeats: int = 4
    share: float = 0.5
    rises: bool = False
    scale: float = 1.0
    embedded: bool = False

    def network(self) -> tuple[Any, Any]:
        """`(init, apply)`, for points as `convergence.random_data` gives them."""
        init, apply = ns.standard_mlp(DEPTH, self.width, residual=True)
        size = convergence.ROWS[self.row].d + 1
        frame = np.linalg.qr(np.random.default_rng(0).normal(size=(AMBIENT, size)))[0].T

        def placed(x: jax.Array) -> jax.Array:
            return x @ frame.astype(x.dtype) if self.embedded else x

        def scaled_init(key: jax.Array, x: jax.Array) -> Any:
            first, *rest = init(key, placed(x))
            return [{name: self.scale * leaf for name, leaf in first.items()}, *rest]

        return scaled_init, lambda params, x: apply(params, placed(x))


def _variants(base: Variant) -> dict[str, Variant]:
    fast = replace(base, rises=True, embedded=True, n=convergence.PAPER_POINTS, degrees=WHOLE_RANGE)
    return {
        "as it stands": base,
        "0.9 of the limit": replace(base, share=0.9),
        "rising rate": replace(base, rises=True),
        "first layer doubled": replace(base, scale=2.0),
        "embedded": replace(base, embedded=True),
        "whole range": replace(fast, width=64, repeats=3),
    }


CIRCLE = Variant("circle_residual", n=512, degrees=(8, 11, 16, 22))
SPHERE = Variant("sphere_residual", n=1001, degrees=(8, 11, 14), repeats=3)
VARIANTS = {
    f"{base.row}, {name}": variant
    for base in (CIRCLE, SPHERE)
    for name, variant in _variants(base).items()
}
VARIANTS["circle_residual, full size"] = replace(
    VARIANTS["circle_residual, whole range"], width=256, degrees=(8, 16, 30), repeats=2
)
AT_FULL_SIZE = {
    f"{base.row}, its kernel{', embedded' * embedded}": replace(
        base,
        n=convergence.PAPER_POINTS,
        embedded=embedded,
        width=256,
        degrees=WHOLE_RANGE,
        repeats=5,
    )
    for base in (CIRCLE, SPHERE)
    for embedded in (False, True)
}


def trained_steps(variant: Variant, rate: float, degree: int, seed: int) -> list[float]:
    """The steps until each of `RULES` is first met; NaN if it never is."""
    row, network = convergence.ROWS[variant.row], variant.network()
    last = DEEP_RATE if variant.rises else rate
    schedule = optax.linear_schedule(rate, last, RISING_STEPS)
    x, y, _ = convergence.random_data(row, variant.n, degree, seed)
    run = ns.train(
        network,
        x,
        y,
        optimizer=optax.sgd(schedule),
        steps=CAP,
        seed=seed,
        dtype="float32",
        tolerance=RULES[-1] ** 0.5,
    )
    counted = np.append(0, np.cumsum(np.asarray(schedule(np.arange(run.steps)), float) / last))
    met = (run.losses <= rule * np.mean(y**2) / 2 * (1 + 1e-6) for rule in RULES)
    return [counted[np.argmax(each)] if each.any() else np.nan for each in met]


def _exponent(degrees: tuple[int, ...], steps: np.ndarray) -> str:
    """From steps of shape (degrees, seeds)."""
    status = np.where(np.isnan(steps), "step_cap", "converged")
    fit = ns.Sweep("", np.array(degrees), np.arange(steps.shape[1]), steps, status).exponent()
    return f"{fit.value:.2f} [{fit.low:.2f}, {fit.high:.2f}]"


def predicted(variant: Variant) -> list[str]:
    """The exponent under each rule, if the network kept the kernel that it starts with."""
    row, (init, apply), by_seed = convergence.ROWS[variant.row], variant.network(), []
    for seed in range(variant.repeats):
        x, *_ = convergence.random_data(row, variant.n, 1, seed)
        sample = ns.sample_spectrum((init, apply), x, seed=seed)
        start, rate = apply(init(jax.random.key(seed), x), x), 1 / sample.eigenvalues[0]
        by_degree = []
        for degree in variant.degrees:
            y = convergence.random_data(row, variant.n, degree, seed)[1]
            goals = np.multiply(RULES, np.mean(y**2))
            by_degree.append(convergence.flow_steps(sample, rate, y - start, goals, FLOW_CAP))
        by_seed.append(by_degree)
    return [_exponent(variant.degrees, steps) for steps in np.transpose(by_seed)]


def trained(name: str) -> tuple[object, ...]:
    """A variant's exponent under each rule, and its median steps at the first and last degree."""
    variant = VARIANTS[name]
    d, seeds = convergence.ROWS[variant.row].d, range(variant.repeats)
    rate = 2 * variant.share * convergence.safe_rate(variant.network(), d, seeds)

    def run(seed: int) -> Numbers:
        return {"steps": [trained_steps(variant, rate, degree, seed) for degree in variant.degrees]}

    by_seed = Context(seed=0, checkpoints=FOLDER / repr(variant)).each_seed(asdict(variant), run)
    by_rule = np.array([numbers["steps"] for numbers in by_seed], dtype=float).T
    first, *_, last = np.median(by_rule[-1], axis=1).round()
    return name, *(_exponent(variant.degrees, steps) for steps in by_rule), first, last


def main() -> None:
    """Prints the exponents, with their 95% intervals over the seeds."""

    def chosen(variants: dict[str, Variant]) -> list[str]:
        return [name for name in variants if any(part in name for part in sys.argv[1:] or [""])]

    rules = [f"to {rule:.0%}" for rule in RULES]
    if rows := [trained(name) for name in chosen(VARIANTS)]:
        print(Table("Trained", ("variant", *rules, "first steps", "last steps"), rows))
    if rows := [(name, *predicted(AT_FULL_SIZE[name])) for name in chosen(AT_FULL_SIZE)]:
        print(Table("The kernel at full size", ("variant", *rules), rows))


if __name__ == "__main__":
    main()
