"""How a Gauss–Newton run judges itself: its best parameters, its window of time, its verdict."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ntkspec.training.newton.sampling import Judgement, Scope, TermSampler
from ntkspec.training.newton.state import GaussNewtonState as State
from ntkspec.training.newton.step_jacobian import ROUNDINGS_IN_AN_ENTRY

# A term is solved if its unseen residual is this share of its size, in root mean square.
SOLVED_BELOW = 1e-3
# Points that are held back show overfitting if their loss is so many times that of the others. At
# the second ratio nothing else is left to learn, and they are released.
OVERFITTED_FROM, RELEASED_FROM = 1e2, 1e4

# The window of time starts at this share. In a step it grows by the second if the residuals within
# it are below a share of their terms' sizes, and else by the third.
FIRST_WINDOW, FAST_GROWTH, SLOW_GROWTH = 0.1, 0.01, 0.002
LEARNT_BELOW = 1e-2


class Judge:
    """`held_out_loss`, if it is given, says which of two flat vectors of parameters is better."""

    def __init__(
        self, samplers: Sequence[TermSampler], held_out_loss: Callable[[np.ndarray], float] | None
    ) -> None:
        self._samplers = samplers
        self._held_out_loss = held_out_loss and functools.lru_cache(maxsize=4)(
            lambda content: held_out_loss(np.frombuffer(content))
        )

    def scope(self, state: State) -> Scope:
        """The points that a step from that state may see."""
        return Scope(self._latest_time(state.window), bool(state.holds_back))

    def _latest_time(self, window: float) -> float:
        if window >= 1:
            return math.inf
        times = np.concatenate([each.times(each.points.x) for each in self._samplers])
        times = times[np.isfinite(times)]
        return float(times.min() + window * np.ptp(times))

    def of(self, parameters: np.ndarray, window: float = 1.0) -> Judgement:
        """The losses of some parameters."""
        latest = self._latest_time(window)
        with np.errstate(all="ignore"):
            by_term = [sampler.judge(parameters, latest) for sampler in self._samplers]
        return Judgement(*np.transpose(by_term))

    def judged(self, state: State, with_average: bool) -> State:
        """With what the loss of its latest parameters shows, and perhaps that of their average."""
        found = self.of(state.latest, state.window)
        state = self._if_better(state.latest, found, state)
        lowest, highest = np.fmin(state.lowest, found.losses), np.fmax(state.highest, found.losses)
        state = state._replace(lowest=lowest, highest=highest)
        if state.holds_back:
            state = state._replace(fitted=found.fitted, unseen=found.unseen)
        if state.window < 1:
            is_learnt = (found.in_window <= LEARNT_BELOW**2 * state.sizes).all()
            growth = FAST_GROWTH if is_learnt else SLOW_GROWTH
            return state._replace(window=min(1.0, state.window + growth))
        if (found.unseen > RELEASED_FROM * found.fitted).any():
            state = state._replace(holds_back=False)
        if with_average:
            state = self._if_better(state.average, self.of(state.average), state)
        return state

    def _if_better(self, parameters: np.ndarray, found: Judgement, state: State) -> State:
        """With those as its best, if they are."""
        if self._held_out_loss is not None:
            new, old = (self._held_out_loss(each.tobytes()) for each in (parameters, state.best))
            is_better = new < old
        elif state.window < 1:  # The loss at later times says nothing yet.
            is_better = bool(np.isfinite(found.losses).all())
        else:  # The difference comes first, since a term may be a large constant.
            is_better = np.sum(found.losses - state.term_losses) < 0
        if not is_better:
            return state
        return state._replace(best=parameters, loss=found.losses.sum(), term_losses=found.losses)

    def is_solved(self, state: State) -> bool:
        """Whether every term's residual is negligible, on points that no step saw if it has any."""
        has_held_back = [sampler.is_held_back.any() for sampler in self._samplers]
        losses = np.maximum(state.term_losses, has_held_back * state.unseen)
        return bool((losses <= self._negligible(state)).all())

    def _negligible(self, state: State) -> np.ndarray:
        """Such a loss, by term. One that is met by construction has only rounding for its size."""
        rounding = ROUNDINGS_IN_AN_ENTRY * max(each.network.rounding for each in self._samplers)
        return np.maximum(SOLVED_BELOW**2 * state.sizes, rounding**2 * state.sizes.sum())

    def overfitting(self, state: State) -> str | None:
        """What to say if a term's residual is far higher on such points, and not negligible."""
        is_apart = state.unseen > OVERFITTED_FROM * state.fitted
        if self._held_out_loss is not None:  # The best parameters may be from before that.
            is_apart &= state.unseen > OVERFITTED_FROM * state.term_losses
        for i in np.flatnonzero(is_apart & (state.unseen > self._negligible(state))):
            name = self._samplers[int(i)].network.model.term
            return (
                f"{'the network' if name is None else f'term {name!r}'} is fitted at its points "
                f"and not between them: its loss was {state.unseen[i]:.1e} on points that were "
                f"held back, and {state.fitted[i]:.1e} on the others. Give it more points, or a "
                "Term that draws them. If the targets are noisy, pass test=...; or to "
                "learn them by heart, hold_back=False"
            )
        return None
