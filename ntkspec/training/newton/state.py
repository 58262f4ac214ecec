"""`GaussNewtonState`: all that a Gauss–Newton run carries from one step to the next."""

from typing import NamedTuple

from ntkspec.backend.arrays import AnyArray


class GaussNewtonState(NamedTuple):
    """A pytree of arrays, whose shapes never change. It holds none of your points.

    Parameters are flat vectors of the P trained numbers. T is the number of terms.

    Attributes:
        step: How many steps have been taken.
        loss: Your own loss at the `best` parameters.
        term_losses: Each term's part of it, (T,).
        best: The parameters that `step` returns, (P,).
        latest: Those from which the next step starts, (P,).
        average: The mean of the last tenth of those, (P,).
        is_stalled: Whether the last call found no step that lowers the loss.
        damping: μ, as a share of the matrix's trace.
        blocks: How many blocks of rows each term has in a step, (T,).
        window: The share of the time axis that is being learnt.
        is_balanced: Whether the steps multiply the terms by their `factors`.
        factors: The weights that balance the terms, (T,).
        scales: The units in which the parameters are damped, (P,).
        influence: The most that each parameter has moved a term, beside a usual one, (P,).
        sizes: The loss that counts as large for each term, (T,).
        highest: The highest loss that each has had, (T,).
        holds_back: Whether some of the fixed points are still kept from the steps.
        fitted: Each term's loss on the points that the steps saw, until all were released, (T,).
        unseen: That on the points that they did not see, (T,).
        lowest: Each term's lowest loss since the last review of progress, (T,).
        reviewed: The same before that review, (T,).
    """

    step: AnyArray
    loss: AnyArray
    term_losses: AnyArray
    best: AnyArray
    latest: AnyArray
    average: AnyArray
    is_stalled: AnyArray
    damping: AnyArray
    blocks: AnyArray
    window: AnyArray
    is_balanced: AnyArray
    factors: AnyArray
    scales: AnyArray
    influence: AnyArray
    sizes: AnyArray
    highest: AnyArray
    holds_back: AnyArray
    fitted: AnyArray
    unseen: AnyArray
    lowest: AnyArray
    reviewed: AnyArray
