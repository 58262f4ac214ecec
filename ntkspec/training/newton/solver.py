"""`GaussNewton`: the steps of `gauss_newton`, for the user's own loop."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike, DTypeLike

from ntkspec.backend import placement
from ntkspec.backend.arrays import PyTree, to_host
from ntkspec.models.model import Filter, Options
from ntkspec.objective.objective import Objective
from ntkspec.objective.terms import Term, find
from ntkspec.training.newton.iteration import Iteration, Settings
from ntkspec.training.newton.state import GaussNewtonState


class GaussNewton:
    """Damped Gauss–Newton as an optimiser, with `init` and `step`, for JAX and PyTorch.

    Its steps are those of `gauss_newton`, and so are its arguments. A step depends on the
    parameters, the state and the terms alone. Call it from Python, and not under `jax.jit`: it
    compiles what it needs at the first step.

    Example:
        >>> import jax.numpy as jnp, numpy as np
        >>> decay = ns.Term(lambda p, t: p[0] * jnp.exp(-p[1] * t),
        ...                 lambda rng, n: rng.uniform(0, 4, n), lambda t: 3 * np.exp(-t / 2))
        >>> params, terms, solver = np.ones(2), {"decay": decay}, ns.GaussNewton()
        >>> state = solver.init(params, terms)
        >>> while state.loss > 1e-20:
        ...     params, state = solver.step(params, state, terms)
        >>> params.round(8)
        array([3. , 0.5])
    """

    def __init__(
        self,
        *,
        time_axis: int | None = None,
        balance: bool | None = None,
        batch_size: int | None = None,
        damping: float = 1e-3,
        hold_back: bool = True,
        seed: int = 0,
        dtype: DTypeLike | None = None,
        trainable: Filter | None = None,
        devices: Sequence[jax.Device] | None = None,
    ) -> None:
        self._settings = Settings(
            time_axis=time_axis,
            balance=balance,
            batch_size=batch_size,
            damping=damping,
            hold_back=hold_back,
        )
        self._options, self._devices = Options(seed=seed, dtype=dtype, trainable=trainable), devices
        self._last: tuple[Iteration | None, Mesh | None] = None, None

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the compiled code."""
        return vars(self) | {"_last": (None, None)}

    def init(self, params: object, terms: Mapping[str, Term]) -> GaussNewtonState:
        """The state before the first step.

        Args:
            params: What the terms' functions take, as in `Term`.
            terms: A dict with a `Term` for each name.

        Returns:
            A pytree of NumPy's arrays, or of tensors for a PyTorch module. Its `loss` is yours.
        """
        with self._iteration(params, terms) as iteration:
            return iteration.objective.network.model.own_arrays(iteration.first_state())

    def step(
        self,
        params: object,
        state: GaussNewtonState | Mapping[str, ArrayLike],
        terms: Mapping[str, Term],
    ) -> tuple[Any, GaussNewtonState]:
        """Takes one step.

        Args:
            params: Those that the last step returned. If you have changed them, it starts there.
            state: From `init` or the last step; or a dict of its fields, as a checkpoint has it.
            terms: As for `init`. They may hold other points.

        Returns:
            The best parameters so far on these terms, and the next state, whose `loss` is theirs.
            A PyTorch module is updated in place, and comes back itself. Anything else is a copy.
        """
        with self._iteration(params, terms) as iteration:
            network = iteration.objective.network
            state = iteration.following(iteration.from_own_parameters(_on_host(state)))
            variables = network.whole(iteration.leaves(state.best))
            return network.model.updated(params, variables), network.model.own_arrays(state)

    @contextlib.contextmanager
    def _iteration(self, params: object, terms: PyTree) -> Iterator[Iteration]:
        if (given := find(terms)) is None:
            raise TypeError("GaussNewton takes (params, terms), with an ns.Term for each name")
        with placement.sharing(self._devices, (params, given), (Term,)) as (mesh, (params, given)):
            objective = Objective.of_terms(params, given, self._options)
            last, last_mesh = self._last
            earlier = last if mesh == last_mesh else None
            iteration = Iteration(objective, self._settings, mesh, earlier=earlier)
            self._last = iteration, mesh
            yield iteration


def _on_host(state: object) -> GaussNewtonState:
    fields = state._asdict() if isinstance(state, GaussNewtonState) else state
    if not isinstance(fields, Mapping) or fields.keys() != set(GaussNewtonState._fields):
        raise TypeError("step takes (params, state, terms), with the state from init or from step")
    return GaussNewtonState(**{name: np.array(to_host(array)) for name, array in fields.items()})
