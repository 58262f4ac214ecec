"""Loaders: any iterable of batches, of which a bounded number is read."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sized
from typing import NamedTuple

import jax
import numpy as np

from ntkspec.backend import placement
from ntkspec.backend.arrays import PyTree
from ntkspec.models import inputs, libraries
from ntkspec.models.model import Options
from ntkspec.objective.objective import Objective, Recipe
from ntkspec.tangents.building import sharing

ENDLESS = 2**31  # points, in a loader that does not say how many it has
MOST_POINTS = 2**16  # that are read of one that may be endless
# Beyond the points that are wanted, a loader is read for rare large rows, up to the first of these
# that is reached: so many times the points, so many batches, and so many numbers.
FURTHER_POINTS, FURTHER_BATCHES, FURTHER_NUMBERS = 8, 64, 2**24
MOST_NUMBERS = 2**27  # in the batches that are kept for short runs
MOST_SHAPES = 8  # of a row, as when each batch is padded to its longest text
TARGET_NAMES = ("y", "label", "labels", "target", "targets")


class LoadedBatch(NamedTuple):
    """Inputs and targets on the host, each an array or a pytree of them."""

    x: PyTree
    y: PyTree

    @property
    def size(self) -> int:
        """Its number of points."""
        return inputs.count(self.x)

    @property
    def form(self) -> Hashable:
        """Equal for batches whose rows have the same shapes."""
        leaves, structure = jax.tree.flatten(self)
        return structure, *(leaf.shape[1:] for leaf in leaves)


class Loaded(NamedTuple):
    """What has been read of a loader.

    Attributes:
        groups: The batches, by the shapes of their rows.
        batch_size: The commonest.
        points: How many the loader has in all.
    """

    groups: list[list[LoadedBatch]]
    batch_size: int
    points: int

    @property
    def sizes(self) -> list[list[int]]:
        """Those of each group's batches."""
        return [[batch.size for batch in group] for group in self.groups]

    def with_batch_size(self, given: int | None) -> "Loaded":
        """Itself, unless a `batch_size` argument contradicts it."""
        if given not in (None, self.batch_size):
            raise ValueError(f"batch_size={given}, but the loader's is {self.batch_size}")
        return self

    def objective(self, network: object, recipe: Recipe, options: Options) -> Objective:
        """With a summand for each group, whose batches are joined. Each has the weight 1."""
        model = libraries.adopt(network)
        joined = (
            jax.tree.map(lambda *parts: np.concatenate(parts), *group) for group in self.groups
        )
        each = [Objective.of_model(model, x, y, None, recipe, options) for x, y in joined]
        whole = dataclasses.replace(each[0], terms=tuple(part.terms[0] for part in each))
        return whole.with_networks(sharing(whole.networks))


def is_loader(x: object, y: object) -> bool:
    """Whether those arguments are a loader, and not arrays. Terms must have been ruled out."""
    is_array = hasattr(x, "shape") or isinstance(x, Mapping | str)
    return y is None and not is_array and (isinstance(x, Iterable) or hasattr(x, "__getitem__"))


def _batches_of(loader: Iterable[object]) -> Iterator[LoadedBatch]:
    count = 0
    for count, given in enumerate(loader, start=1):
        x, y = jax.tree.map(_gathered, _parts(given))
        batch = LoadedBatch(
            *(
                inputs.as_arrays(f"the {n} of batch {count}", a)
                for n, a in zip("xy", (x, y), strict=True)
            )
        )
        if batch.size != inputs.count(batch.y):
            raise ValueError(
                f"batch {count} has {batch.size} inputs and {inputs.count(batch.y)} targets: each "
                "needs a row per point"
            )
        yield batch
    if not count:
        raise ValueError("the loader gave no batch: it is empty, or has been read already")


def _gathered(leaf: object) -> object:
    """A batch may be spread over the devices of several processes."""
    return placement.gather(leaf) if isinstance(leaf, jax.Array) else leaf


def _parts(batch: object) -> tuple[object, object]:
    if isinstance(batch, tuple | list) and len(batch) > 1 and not np.isscalar(batch[0]):
        return batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1]
    if isinstance(batch, Mapping):
        names = [name for name in batch if str(name).lower() in TARGET_NAMES]
        rest = {name: value for name, value in batch.items() if name not in names}
        if len(names) == 1 and rest:
            return next(iter(rest.values())) if len(rest) == 1 else rest, batch[names[0]]
    found = (
        f"a dict of {list(batch)}" if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
    )
    raise TypeError(
        f"y is missing, and the second argument is no loader, since it gives {found}: a batch is "
        f"(x, y), or a dict with its targets under one of {', '.join(TARGET_NAMES)}"
    )


def read(loader: Iterable[object], points: int | None, seed: int) -> Loaded:
    """At least that many of its points, if it has them; or all."""
    wanted = points or (ENDLESS if _length(loader) else MOST_POINTS)

    def is_enough(batches: int, seen: int, numbers: int) -> bool:
        shares = (
            seen / wanted / FURTHER_POINTS,
            batches / FURTHER_BATCHES,
            numbers / FURTHER_NUMBERS,
        )
        return seen >= wanted and (points is None or max(shares) >= 1)

    return _read(loader, seed, is_enough)


def first_batches(
    loader: Iterable[object], count: int, seed: int, most_numbers: int = MOST_NUMBERS
) -> Loaded:
    """That many of them; or fewer, if it has no more or they hold that many numbers."""
    return _read(
        loader, seed, lambda batches, _, numbers: batches == count or numbers >= most_numbers
    )


def _read(
    loader: Iterable[object], seed: int, is_enough: Callable[[int, int, int], bool]
) -> Loaded:
    """`is_enough` gets the batches, the points and the numbers so far."""
    groups: dict[Hashable, list[LoadedBatch]] = {}
    length, seen, numbers = _length(loader), 0, 0
    with libraries.seeded(seed, loader):  # It may shuffle.
        for count, batch in enumerate(_batches_of(loader), start=1):
            if batch.form not in groups and len(groups) == MOST_SHAPES:
                break
            groups.setdefault(batch.form, []).append(batch)
            seen, numbers = seen + batch.size, numbers + sum(a.size for a in jax.tree.leaves(batch))
            if is_enough(count, seen, numbers):
                break
        else:
            length = count
    sizes = [batch.size for batch in itertools.chain(*groups.values())]
    batch_size = max(set(sizes), key=lambda size: (sizes.count(size), size))
    in_all = seen + (length - len(sizes)) * batch_size if length else ENDLESS
    return Loaded(list(groups.values()), batch_size, max(in_all, seen))


def _length(loader: object) -> int | None:
    try:
        return len(loader) if isinstance(loader, Sized) else None
    except TypeError:  # A `DataLoader` of a stream has the method, and no length.
        return None
