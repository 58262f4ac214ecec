"""`Trajectory`: a run's first and last parameters, and what a file may keep of them."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from ntkspec.backend.arrays import Leaves, PyTree
from ntkspec.domains.points import near_unit
from ntkspec.models.trainable import is_inexact
from ntkspec.tangents.gram import TangentGram
from ntkspec.tangents.linearisation import Linearisation
from ntkspec.tangents.network import Network, Variables, copied

OUTPUTS_KEPT = 4096
MOST_ROWS_FOR_A_FILE = 1024  # of the kernels whose drift is measured when a run is saved


@dataclass(frozen=True, eq=False)
class Trajectory:
    """Where a run began and ended, on the host.

    Attributes:
        name: The network's.
        start: Its variables at step 0.
        end: Its trained leaves after the last step.
        samples: A few of each term's inputs. A file has random ones of their shapes and dtypes.
        floats_only: Whether `start` lacks the leaves that are no real floats, as format 1 did.
        outputs: Some at the start and at the end, by which a file knows its code; if it has them.
        measured: `kernel_drift` and `nonlinearity`, if the `samples` are no longer the user's.
        networks: Each term's code, on its sample; none if a file has come without it.
    """

    name: str
    start: Variables
    end: Leaves
    samples: list[PyTree]
    floats_only: bool = False
    outputs: np.ndarray | None = None
    measured: tuple[float, float] | None = None
    networks: Sequence[Network] = ()

    @classmethod
    def of(cls, networks: Sequence[Network], end: Leaves) -> "Trajectory":
        """From networks at their start, which may be on a device."""
        start = networks[0].variables.on_host()
        few = [network.with_variables(start).sample() for network in networks]
        return cls(
            name=networks[0].model.name,
            start=start,
            end=list(map(np.array, end)),
            samples=[network.x for network in few],
            networks=few,
        )

    def params(self, trained: Leaves) -> PyTree:
        """A copy of the variables as the network's library has them; or else of their floats."""
        if not self.networks:
            return [copied(leaf) for leaf in self.start.after(trained).leaves if is_inexact(leaf)]
        return self.networks[0].present(trained)

    def require_networks(self) -> Sequence[Network]:
        """The networks, or the way to get them back."""
        if not self.networks:
            raise ValueError("a file cannot hold your own code: use ns.load(path, network=...)")
        return self.networks

    def kernel_drift(self) -> float:
        """As in `Run`."""
        if self.measured is not None:
            return self.measured[0]
        gram = TangentGram(self.require_networks())
        before, after = gram.matrix(), gram.at(self.end).matrix()
        with np.errstate(all="ignore"):
            return float(np.linalg.norm(after - before) / np.linalg.norm(before))

    def nonlinearity(self) -> float:
        """As in `Run`."""
        if self.measured is not None:
            return self.measured[1]
        linearisation = Linearisation(self.require_networks())
        change, beyond = linearisation.beyond_linear(self.start.trained, self.end)
        with np.errstate(all="ignore"):
            return float(np.linalg.norm(beyond) / np.linalg.norm(change)) if beyond.any() else 0.0

    def for_a_file(self) -> "Trajectory":
        """The same without the user's rows, and so with what is measured on those."""
        if self.measured is not None:
            return self
        is_small = sum(network.layout.size for network in self.networks) <= MOST_ROWS_FOR_A_FILE
        drift = _or_nan(self.kernel_drift) if is_small else math.nan
        rng = np.random.default_rng(0)
        samples = jax.tree.map(lambda rows: _stand_in(rows, rng), self.samples)
        pairs = zip(self.networks, samples, strict=False)
        public = dataclasses.replace(
            self,
            samples=samples,
            measured=(drift, _or_nan(self.nonlinearity)),
            networks=[dataclasses.replace(network, x=x) for network, x in pairs],
        )
        return dataclasses.replace(public, outputs=public.some_outputs())

    def some_outputs(self) -> np.ndarray | None:
        """Those on the samples at the start and at the end; None if its code cannot give them."""
        # The user's code may raise anything on inputs that it dislikes.
        with contextlib.suppress(Exception):
            at = Linearisation(self.require_networks()).outputs
            both = np.array([at(self.start.trained), at(self.end)])
            return both[:, :: math.ceil(both.shape[1] / OUTPUTS_KEPT)]
        return None

    def gives_its_outputs(self) -> bool:
        """Whether its code gives those of its file, to half of their digits."""
        if (saved := self.outputs) is None:
            return True
        found = self.some_outputs()
        if found is None or found.shape != saved.shape:
            return False
        sizes = np.abs(saved).max(axis=1, keepdims=True, where=np.isfinite(saved), initial=0)
        within = math.sqrt(max(network.rounding for network in self.networks)) * sizes
        return bool(np.isclose(found, saved, rtol=0, atol=within, equal_nan=True).all())


def _or_nan(measure: Callable[[], float]) -> float:
    """A run is saved even if its network has no kernel, or none that fits in memory."""
    try:
        return measure()
    except Exception:
        return math.nan


def _stand_in(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Random rows that most models take: floats within (0, 1), and tokens or flags of 0 and 1."""
    if not is_inexact(rows):
        return rng.integers(2 if rows.any() else 1, size=rows.shape).astype(rows.dtype)
    drawn = rng.uniform(0.1, 0.9, rows.shape)
    is_unit = rows.ndim == 2 and near_unit(rows)  # A built-in network then normalises new rows too.
    return drawn / np.linalg.norm(drawn, axis=1, keepdims=True) if is_unit else drawn
