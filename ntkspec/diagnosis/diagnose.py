"""`diagnose`: one call that says why a network does not learn."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ntkspec.backend.arrays import PyTree
from ntkspec.boundary import arguments
from ntkspec.diagnosis import not_finite
from ntkspec.diagnosis.checkup import Checkup, Labels
from ntkspec.diagnosis.examiner import Examiner, Reading
from ntkspec.diagnosis.layers import layer_name
from ntkspec.diagnosis.result import Diagnosis, Finding
from ntkspec.linalg.lanczos import Lanczos
from ntkspec.linalg.operator import Weighted
from ntkspec.models import libraries
from ntkspec.models.model import Filter, Options
from ntkspec.objective import loaders, terms
from ntkspec.objective.objective import Objective, Recipe, objective_of
from ntkspec.objective.sampling import Sample
from ntkspec.tangents.gram import TangentGram
from ntkspec.tangents.network import NoGradientError

# The sample has as many points as a batch, within these limits.
FEWEST_POINTS, MOST_POINTS = 32, 256
# A loader is read up to the first of these that is reached. Coordinates need all their neighbours.
MOST_BATCHES, MOST_NUMBERS = 128, 2**21
PRODUCTS = 10  # of Lanczos' method, for the plot


def diagnose(
    network: object,
    x: PyTree,
    y: ArrayLike | None = None,
    *,
    loss: str | Callable[[Any, Any], Any] = "squared",
    batch_size: int | None = None,
    weights: ArrayLike | None = None,
    center: bool | None = None,
    width: int | None = None,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    trainable: Filter | None = None,
) -> Diagnosis:
    """Says why a network does not learn, and what to change. It trains nothing.

    It reads the tangent kernel layer by layer, on one batch, before training or at a checkpoint.
    Where something looks odd, it tries the cure on a copy, and reports it only if the kernel
    improves. It looks for values that are not finite, cut gradients, dead units, inputs, targets or
    layers of the wrong scale, a vanishing signal, terms that drown each other, and, for a network
    on coordinates, features that are too smooth or too sharp. Your model does not change.

    Args:
        network: As for `curvature`, and so are all the arguments not listed here: a module of Flax,
            Equinox or PyTorch, or `(params, apply)`. For a loss of several parts, pass
            `(params, terms)`.
        x: The inputs; or, with no `y`, a loader, of which up to 128 batches are read.
        y: The targets.
        loss: A name, or any function of (outputs, targets) in the network's framework.
        batch_size: That of your loop, if `x` is no loader. The kernel is read on as many points,
            but on at least 32 and at most 256.
        weights: One for each point. The targets of points of weight 0 are ignored, and may be NaN.
        dtype: The precision, which is your own by default.

    Returns:
        A result whose `findings` each have a `kind`, `where`, `evidence`, `advice` and `factor`.
        The gravest comes first, and a healthy network has none.

    Example:
        >>> import flax.linen as nn, numpy as np
        >>> x = np.random.default_rng(0).normal(size=(200, 8))
        >>> y = np.sin(x[:, 0]) + x[:, 1]
        >>> x[:, 5] *= 1000
        >>> model = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(1)])
        >>> [(f.kind, f.where, round(f.factor, 3)) for f in ns.diagnose(model, x, y).findings]
        [('input_scale', 'x[:, 5]', 0.001)]
    """
    size = None if batch_size is None else arguments.integer("batch_size", batch_size, 1)
    network, labels = libraries.as_it_trains(network), Labels(*map(_labels_of, (x, y)))
    model = libraries.holder_of(network) if terms.find(x) else libraries.adopt(network)
    dtype = model.loop_dtype() if dtype is None else dtype  # What overflows depends on it.
    options = Options(width=width, seed=seed, dtype=dtype, trainable=trainable, training=True)
    try:
        if terms.find(x) is None and loaders.is_loader(x, y):
            arguments.refuse("applies to arrays, and not to a loader", weights=weights)
            whole, sample = _of_loader(network, x, size, Recipe(loss=loss, center=center), options)
        else:
            whole = objective_of(network, x, y, options, weights=weights, loss=loss, center=center)
            sample = Sample.of_arrays(whole, x, _sample_size(size), size)
    except arguments.NotFiniteError as error:
        return _cut_short(
            model.name, not_finite.spoilt_data(error, labels._asdict().get(error.name))
        )
    except NoGradientError:
        evidence = "The outputs are cut off from every parameter that is trained."
        advice = "Look for no_grad, detach, or a torch.autograd.grad without create_graph=True."
        return _cut_short(model.name, Finding("no_gradient", "the outputs", evidence, advice))
    examiner = Examiner(sample.objective)
    if finding := not_finite.spoilt_parameters(examiner):
        return _cut_short(whole.network.model.name, finding)
    with np.errstate(all="ignore"):  # A faulty network overflows and underflows.
        return _examined(examiner, whole, labels)


def _labels_of(data: object) -> list[object] | None:
    columns = getattr(data, "columns", None)
    return None if columns is None else list(columns)


def _sample_size(batch_size: int | None) -> int:
    return int(np.clip(batch_size or MOST_POINTS, FEWEST_POINTS, MOST_POINTS))


def _of_loader(
    network: object, loader: Any, batch_size: int | None, recipe: Recipe, options: Options
) -> tuple[Objective, Sample]:
    """Where batches differ in the shape of a row, the commonest shape stands for all."""
    loaded = loaders.first_batches(loader, MOST_BATCHES, options.seed, MOST_NUMBERS)
    loaded = loaded.with_batch_size(batch_size)._replace(groups=[max(loaded.groups, key=len)])
    whole = loaded.objective(network, recipe, options)
    return whole, Sample.of_loader(whole, loaded, _sample_size(loaded.batch_size))


def _cut_short(name: str, finding: Finding) -> Diagnosis:
    checked, nothing = "The other checks can run once this is mended.", np.zeros(0)
    return Diagnosis(name, [finding], checked, [], nothing, nothing, nothing)


def _examined(examiner: Examiner, whole: Objective, labels: Labels) -> Diagnosis:
    reading, objective = examiner.read(examiner.given), examiner.objective
    checkup = Checkup(examiner, reading, whole, labels)
    checkup.run()
    *most, last = checkup.checked
    points = sum(network.points for network in objective.networks)
    what = f"{', '.join(most)}, and {last}" if most else last
    found = Diagnosis(
        name=objective.network.model.name,
        findings=checkup.findings,
        checked=" ".join([f"Checked on {points:,} points: {what}.", *checkup.notes]),
        layers=[],
        traces=np.zeros(0),
        eigenvalues=np.zeros(0),
        power=np.zeros(0),
    )
    if not reading.is_finite:
        return found
    parts = {layer_name(layer, examiner.names): layer.leaves for layer in examiner.layers}
    in_layers = {i for leaves in parts.values() for i in leaves}
    parts |= {name: [i] for i, name in enumerate(examiner.names) if i not in in_layers}
    names = sorted(parts, key=lambda name: min(parts[name]))
    traces = np.array([reading.traces[:, parts[name]].sum() for name in names])
    eigenvalues, power = _spectral_measure(examiner, reading)
    return dataclasses.replace(
        found, layers=names, traces=traces, eigenvalues=eigenvalues, power=power
    )


def _spectral_measure(examiner: Examiner, reading: Reading) -> tuple[np.ndarray, np.ndarray]:
    """The nodes and weights of Gauss's rule for the residual, over the kernel's eigenvalues."""
    objective, slopes = examiner.objective, []
    for term, outputs in zip(objective.terms, reading.outputs, strict=True):
        slopes.append(term.loss.criterion.gradient(outputs, term.y).ravel() * len(outputs))
    roots = np.sqrt(objective.row_weights)
    start = roots * np.concatenate(slopes)
    if not (0 < (length := np.linalg.norm(start)) < np.inf and reading.traces.any()):
        return np.zeros(0), np.zeros(0)
    try:
        operator = Weighted(TangentGram(objective.networks), objective.row_weights)
        lanczos = Lanczos(operator, start / length)
        while lanczos.products < PRODUCTS and not lanczos.is_exhausted:
            lanczos.step()
    except ValueError:  # A custom backward pass may allow no products. The checks need none.
        return np.zeros(0), np.zeros(0)
    values, vectors = lanczos.tridiagonal.eigenpairs()
    return values, vectors[0] ** 2
