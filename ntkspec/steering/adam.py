"""Adam, frozen at one of its states."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax

from ntkspec.backend.arrays import Leaves, PyTree
from ntkspec.boundary import arguments
from ntkspec.models import libraries

DEFAULT_B1 = 0.9
DEFAULT_B2 = 0.999
DEFAULT_EPS = 1e-8
INJECTED = ["b1", "b2", "eps", "eps_root", "learning_rate"]
STATES_AFTER_ADAMW = 2  # its weight decay and its rate


@dataclass(frozen=True, eq=False)
class FrozenAdam:
    """What a state holds, with the user's or optax's values for what it does not.

    Attributes:
        moments: Adam's own part of the state, with `count`, `mu` and `nu`.
        settings: b1, b2, eps and eps_root; and `learning_rate`, if the state has it.
        doubt: Why its structure is not that of Adam or AdamW; None if it is.
        shares: Each trained leaf's share of the rate, if they may differ.
    """

    moments: Any
    settings: dict[str, float]
    doubt: str | None
    shares: list[float] | None

    @classmethod
    def of(cls, state: PyTree, b2: float, eps: float, params: object) -> "FrozenAdam":
        """From the arguments of a public call. `params` is its network."""
        readings = (library.read_adam(state, params) for library in libraries.imported())
        foreign = next(filter(None, readings), None)
        parts = list(_parts(foreign or state))
        found = [i for i, part in enumerate(parts) if {"count", "nu"} <= set(part._fields)]
        if len(found) != 1:
            raise TypeError(
                f"adam_state holds {len(found)} states of Adam, and needs one: pass what "
                "optax.adam(...).update last returned, or in NNX optimizer.opt_state"
            )
        before, moments, after = parts[: found[0]], parts[found[0]], parts[found[0] + 1 :]
        given = {"b2": arguments.number("b2", b2, below=1), "eps": arguments.number("eps", eps)}
        injected = {
            name: _number(value)
            for states, names in ((after, ["learning_rate"]), (before, INJECTED))
            for part in states
            for name, value in getattr(part, "hyperparams", {}).items()
            if name in names
        }
        for name, default in {"b2": DEFAULT_B2, "eps": DEFAULT_EPS}.items():
            held = injected.get(name, given[name])
            if given[name] != default and not math.isclose(given[name], held, rel_tol=1e-6):
                raise ValueError(
                    f"{name}={given[name]:g}, but adam_state holds {held:g}: leave it out"
                )
        settings = {"b1": DEFAULT_B1, "eps_root": 0.0} | given | injected
        return cls(
            moments, settings, _doubt(before, moments, after), foreign.shares if foreign else None
        )

    @property
    def count(self) -> float:
        """How many gradients it has seen."""
        return _number(self.moments.count)

    def moment(self, name: str) -> list[np.ndarray]:
        """The leaves of "mu" or "nu"."""
        leaves = jax.tree.leaves(getattr(self.moments, name))
        return [arguments.any_array("adam_state", leaf) for leaf in leaves]

    def roots(self, trained: Leaves) -> list[np.ndarray]:
        """√v̂ for each trained leaf."""
        if not self.count:
            raise ValueError("adam_state has seen no gradient yet: take some real steps first")
        second = self.moment("nu")
        shapes, wanted = ([np.shape(leaf) for leaf in leaves] for leaves in (second, trained))
        if shapes != wanted:
            raise ValueError(
                f"adam_state has moments of the shapes {shapes}, and the network trains {wanted}"
            )
        correction = 1 - self.settings["b2"] ** self.count
        return [np.sqrt(nu.real / correction + self.settings["eps_root"]) for nu in second]

    def preconditioner(self, trained: Leaves) -> Leaves:
        """1 / (√v̂ + ε) for each."""
        leaves = zip(self.shares or [1] * len(trained), self.roots(trained), trained, strict=True)
        eps = self.settings["eps"]
        return [(share / (root + eps)).astype(leaf.dtype) for share, root, leaf in leaves]


def adam_of(state: PyTree, b2: float, eps: float, params: object) -> FrozenAdam | None:
    """That of an `adam_state` argument, if there is one."""
    if state is not None:
        return FrozenAdam.of(state, b2, eps, params)
    given = {"b2": None if b2 == DEFAULT_B2 else b2, "eps": None if eps == DEFAULT_EPS else eps}
    arguments.refuse("describes an adam_state, and there is none", **given)
    return None


def _parts(state: PyTree) -> Iterator[Any]:
    """The named tuples within a state, in order. A wrapper comes before what it wraps."""
    for node in jax.tree.leaves(state, is_leaf=lambda node: hasattr(node, "_fields")):
        if hasattr(node, "_fields"):
            yield node
            yield from () if "nu" in node._fields else _parts(tuple(node))


def _doubt(before: list[Any], moments: Any, after: list[Any]) -> str | None:
    if not isinstance(moments, optax.ScaleByAdamState):
        return f"the state is a {type(moments).__name__}"
    if any(isinstance(part, optax.MultiStepsState) for part in before):
        return (
            "MultiSteps updates only once in several steps. Pass its inner_opt_state, and count "
            "steps in updates"
        )
    if _count_steps(after) > STATES_AFTER_ADAMW:
        return "more follows Adam in the chain than a rate and weight decay, as in LAMB"
    return None


def _count_steps(parts: list[Any]) -> int:
    """How many transformations these are. A wrapper is none, and nor is a sign after a schedule."""
    inner = [part for part in parts if "inner_state" not in part._fields]
    is_signed = [type(part) for part in inner[-2:]] == [
        optax.ScaleByScheduleState,
        optax.EmptyState,
    ]
    return len(inner) - is_signed


def _number(value: PyTree) -> float:
    """NNX wraps each number in a variable."""
    return float(np.real(jax.tree.leaves(value)[0]))
