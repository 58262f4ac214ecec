"""From what the user passed to a `Network`, once, at the public call."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec.backend import programs
from ntkspec.backend.arrays import Leaves, PyTree
from ntkspec.backend.precision import (
    has_float64_throughout,
    is_staging,
    is_traced,
    training_dtype,
    working_in,
)
from ntkspec.boundary.feedback import TrainingWarning, warn
from ntkspec.networks import libraries
from ntkspec.networks.jax_network import JaxNetwork
from ntkspec.networks.model import Framework, Model, Options, example_of
from ntkspec.networks.network import Network, Variables
from ntkspec.networks.trainable import is_inexact, paths, selected

FLOAT32 = np.dtype("float32")


def build(model: Model, x: object, options: Options, points: int | None = None) -> Network:
    """The network on the user's inputs. `points` is their number, if that is known."""
    if options.width is not None and not model.has_width:
        raise ValueError("width applies to built-in networks only: your own has its width")
    framework, failures = framework_of(model), list[Exception]()
    for reading in model.readings(x, points):
        try:
            network = framework.attempt(model, reading.inputs, options)
        except Exception as error:  # The user's code may raise anything on inputs that it dislikes.
            _refuse_training_mode(error)
            if reading.as_given:
                failures.append(error)
        else:
            return framework.settle(network, options)
    raise failures[0]


def framework_of(model: Model) -> Framework:
    """JAX, unless the model's library has its own."""
    in_jax = Framework(JaxNetwork, _in_a_precision_that_works, _as_the_user_means_it)
    return model.holder.framework() or in_jax


def traced_or_not(
    make: Callable[[Options], list[Network]], options: Options, given: PyTree
) -> tuple[list[Network], bool]:
    """For a call that works under jit, vmap and grad: its networks, and whether it is under one.

    `given` holds the user's arrays. A trace cannot have float64 unless JAX has it throughout.
    """
    if not (is_staging() or is_traced(*jax.tree.leaves(given))):
        networks = make(options)
        if not any(network.is_traced for network in networks):  # They may close over a tracer.
            return networks, False
    if jax.dtypes.canonicalize_dtype(np.float64) == np.float64:
        return make(options), True
    if options.dtype is not None and training_dtype(options.dtype) == np.float64:
        raise ValueError("dtype='float64' under jit, grad or vmap needs jax.enable_x64 around them")
    return make(dataclasses.replace(options, dtype=FLOAT32)), True


def sharing(networks: Sequence[Network]) -> list[Network]:
    """Networks of one precision with the first's variables, trained where all would train them."""
    first = networks[0].variables
    trained_at = [i for i in first.trained_at if all(i in n.variables.trained_at for n in networks)]
    shared = dataclasses.replace(first, trained_at=trained_at)
    return [dataclasses.replace(network, variables=shared) for network in networks]


def draw(model: Model, x: PyTree, options: Options) -> PyTree:
    """The variables that the user's own call would give.

    This runs in the user's precision and not in ours, since one key draws other numbers in each.
    """
    with jax.numpy_rank_promotion("allow"):
        return model.init(jax.random.key(options.seed), example_of(x), options)


def as_format_1_drew(model: Model, x: PyTree, like: Variables) -> JaxNetwork:
    """The network behind a file of format 1, which was drawn in the working precision."""
    with working_in(like.dtype):
        options = Options(width=like.width, seed=like.seed, dtype=like.dtype)
        leaves, structure = jax.tree.flatten(draw(model, x, options))
    cast = [_cast(leaf, like.dtype) if is_inexact(leaf) else leaf for leaf in leaves]
    real = [i for i, leaf in enumerate(cast) if is_inexact(leaf) and not jnp.iscomplexobj(leaf)]
    return JaxNetwork(model, structure, dataclasses.replace(like, leaves=cast, trained_at=real), x)


def _in_a_precision_that_works(model: Model, x: PyTree, options: Options) -> Network:
    leaves, structure = jax.tree.flatten(draw(model, x, options))
    # Until `apply` has been traced, every float array counts as trained.
    floats = [i for i, leaf in enumerate(leaves) if is_inexact(leaf)]
    if not floats:
        raise ValueError("the network's parameters hold no float array to train")
    drawn = Variables(leaves=leaves, trained_at=floats, seed=options.seed, width=options.width)

    def traced_in(dtype: np.dtype) -> JaxNetwork:
        cast = [_cast(leaf, dtype) if is_inexact(leaf) else leaf for leaf in leaves]
        network = JaxNetwork(model, structure, dataclasses.replace(drawn, leaves=cast), x)
        network.trace  # noqa: B018
        return network

    dtype, ambient = training_dtype(options.dtype), jax.dtypes.canonicalize_dtype(np.float64)
    try:
        network = traced_in(dtype)
    except TypeError as error:
        if dtype == FLOAT32:
            raise
        network = traced_in(FLOAT32)  # A recurrent cell's carry, for one, is made in float32.
        if options.dtype is not None:
            raise TypeError(
                "the network makes float32 arrays that must match its others, and so cannot run "
                "in float64: leave out dtype, or pass dtype='float32'"
            ) from error
    if network.dtype != ambient and _draws(network):
        own = traced_in(ambient)
        if _draws(own) != _draws(network):
            if options.dtype is None:
                return own
            warn(
                f"apply draws random numbers, and one key gives others in {network.dtype} than in "
                f"your {ambient}: give those draws a dtype, or leave out dtype",
                TrainingWarning,
            )
    return network


def _cast(leaf: Any, dtype: np.dtype) -> jax.Array:
    own = leaf.copy() if isinstance(leaf, np.ndarray) else leaf  # JAX may share NumPy's memory.
    with working_in(dtype):
        return jnp.asarray(own, np.result_type(dtype, 1j) if jnp.iscomplexobj(leaf) else dtype)


def _draws(network: JaxNetwork) -> list[int]:
    """The width in bits of each random draw in `apply`."""
    return [operation.params["bit_width"] for operation in network.operations("random_bits")]


def _moves(network: JaxNetwork, pick: Callable[[PyTree], PyTree]) -> bool:
    """Whether a call writes to some of the variables."""
    written: list[bool] = []

    def call(trained: Leaves, fixed: Leaves, x: PyTree) -> None:
        before = pick(network.model.present(network.whole(trained, fixed)))
        after = pick(network.model.after_a_call(network.whole(trained, fixed), x))
        written.extend(map(operator.is_not, jax.tree.leaves(before), jax.tree.leaves(after)))

    with working_in(network.dtype), jax.numpy_rank_promotion("allow"):
        shapes = network.input_shapes(network.points)
        programs.trace_of(call, network.trained, network.fixed, shapes)
    return any(written)


def _refuse_callbacks_in_float64(network: JaxNetwork) -> None:
    """JAX may run a callback in another thread, which is outside our scope of float64."""
    callbacks = network.operations("pure_callback") + network.operations("io_callback")
    dtypes = {result.aval.dtype.name for each in callbacks for result in each.outvars}
    if dtypes & {"float64", "complex128", "int64"} and not has_float64_throughout():
        raise ValueError(
            "the network has a callback, which can return float64 only if JAX has that throughout: "
            'pass dtype="float32", or set jax.config.update("jax_enable_x64", True)'
        )


def _refuse_training_mode(error: Exception) -> None:
    for library in libraries.imported():
        if fix := library.explain(error):
            raise ValueError(f"{libraries.TRAINING_MODE}: {fix}") from error


def _as_the_user_means_it(given: Network, options: Options) -> Network:
    """Refuses layers in training mode, and trains only what the filter or the library would."""
    _refuse_callbacks_in_float64(network := given.in_jax())
    model, variables = network.model, network.whole(network.trained)
    params, draws = model.present(variables), bool(_draws(network))
    for library in libraries.imported():
        if fix := library.objection(params, draws, functools.partial(_moves, network)):
            raise ValueError(f"{libraries.TRAINING_MODE}: {fix}")

    leaves = list(network.variables.leaves)
    if options.trainable is None:
        wanted = _trained_by_default(network, variables)
        _warn_of_python_numbers(variables, wanted)
    else:
        answers = (library.select(options.trainable, variables) for library in libraries.imported())
        wanted = next(filter(None, answers), []) or selected(options.trainable, variables)
        model.check_choice(wanted)
        for i in np.flatnonzero(wanted):
            if isinstance(leaves[i], float | complex):
                leaves[i] = _cast(leaves[i], network.dtype)
    trained_at = [i for i, leaf in enumerate(leaves) if wanted[i] and is_inexact(leaf)]
    if not trained_at:
        raise ValueError(
            f"no float array is left to train: trainable=... can name any of {paths(variables)}"
        )
    if trained_at == network.variables.trained_at:
        return network
    chosen = dataclasses.replace(network.variables, leaves=leaves, trained_at=trained_at)
    return dataclasses.replace(network, variables=chosen)


def _trained_by_default(network: JaxNetwork, variables: PyTree) -> list[bool]:
    def trace() -> None:
        if network.model.is_all_parameters(variables):
            return
        with working_in(network.dtype), jax.numpy_rank_promotion("allow"):
            shapes = network.input_shapes(network.points)
            programs.trace_of(lambda x: network.model.apply(variables, x), shapes)

    left_alone = [library.untrained(variables, trace) for library in libraries.imported()]
    return [not any(flags) for flags in zip(*left_alone, strict=True)]


def _warn_of_python_numbers(variables: PyTree, wanted: list[bool]) -> None:
    leaves = zip(paths(variables), jax.tree.leaves(variables), wanted, strict=True)
    numbers = [path for path, leaf, flag in leaves if flag and isinstance(leaf, float | complex)]
    if numbers:
        warn(
            f"the Python numbers among the parameters are not trained ({', '.join(numbers)}): "
            "make arrays of them, or say what is trained with trainable=...",
            TrainingWarning,
        )
