"""From a model to a `JaxNetwork`: its variables, its precision, and what of it is trained."""

import contextlib
import dataclasses
from collections.abc import Callable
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
from ntkspec.models import inputs, libraries
from ntkspec.models.model import (
    Model,
    Options,
    is_array,
    is_inexact,
    paths,
    selected,
)
from ntkspec.models.modes import Mode
from ntkspec.tangents.jacobian import Framework
from ntkspec.tangents.jax.jacobian import JaxJacobian
from ntkspec.tangents.jax.network import JaxNetwork
from ntkspec.tangents.network import Network, Variables, copied

FLOAT32 = np.dtype("float32")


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


def draw(model: Model, x: PyTree, options: Options) -> PyTree:
    """The variables that the user's own call would give.

    This runs in the user's precision and not in ours, since one key draws other numbers in each.
    """
    if model.start is not None:
        return model.start
    example = jax.tree.map(jnp.asarray, inputs.take(x, np.arange(1)))
    with jax.numpy_rank_promotion("allow"):
        return model.init(jax.random.key(options.seed), example, options)


def as_format_1_drew(model: Model, x: PyTree, like: Variables) -> JaxNetwork:
    """The network behind a file of format 1, which was drawn in the working precision."""
    with working_in(like.dtype):
        options = Options(width=like.width, seed=like.seed, dtype=like.dtype)
        leaves, structure = jax.tree.flatten(draw(model, x, options))
    cast = [_cast(leaf, like.dtype) if is_inexact(leaf) else leaf for leaf in leaves]
    real = [i for i, leaf in enumerate(cast) if is_inexact(leaf) and not jnp.iscomplexobj(leaf)]
    return JaxNetwork(model, structure, dataclasses.replace(like, leaves=cast, trained_at=real), x)


def _in_its_mode(model: Model, x: PyTree, options: Options) -> Network:
    """As it is written, unless a call with flags and a key draws numbers or writes to state."""
    network = None
    # Whatever the model lacked may be a flag, a key, or leave to write. If not, it fails again.
    with contextlib.suppress(Exception):
        network = _in_a_precision_that_works(model, x, options)
    if network is not None:
        variables = network.whole(network.trained)
        has_state = any(library.has_state(variables) for library in libraries.imported())
        if not (has_state or (options.training and model.has_switches)):
            return network
    training = _in_a_precision_that_works(model.in_mode(Mode.TRAINING), x, options)
    variables = training.whole(training.trained)
    kept = np.any([library.parameters(variables) for library in libraries.imported()], axis=0)
    written_at = [i for i in training.effects.written_at if not kept[i]]
    if network is not None and not (written_at or training.draws):
        return network
    trained_at = [i for i in training.variables.trained_at if i not in written_at]
    return training.with_variables(
        dataclasses.replace(training.variables, trained_at=trained_at, written_at=written_at)
    )


def _in_a_precision_that_works(model: Model, x: PyTree, options: Options) -> JaxNetwork:
    leaves, structure = jax.tree.flatten(draw(model, x, options))
    # Until `apply` has been traced, every float array counts as trained.
    if not any(map(is_inexact, leaves)):  # Then its Python floats must carry the precision.
        leaves = [np.asarray(leaf) if _is_python_float(leaf) else leaf for leaf in leaves]
    floats = [i for i, leaf in enumerate(leaves) if is_inexact(leaf)]
    if not floats:
        raise ValueError("the network's parameters hold no float to train: write 1.0 for 1")
    drawn = Variables(leaves=leaves, trained_at=floats, seed=options.seed, width=options.width)

    def traced_in(dtype: np.dtype) -> JaxNetwork:
        cast = [_cast(leaf, dtype) if is_inexact(leaf) else _kept(leaf) for leaf in leaves]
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
        as_the_user_runs_it = traced_in(ambient)
        if _draws(as_the_user_runs_it) != _draws(network):
            if options.dtype is None:
                return as_the_user_runs_it
            if model.mode is Mode.TRAINING:  # Any mask will do.
                return network
            warn(
                f"apply draws random numbers, and one key gives others in {network.dtype} than in "
                f"your {ambient}: give those draws a dtype, or leave out dtype",
                TrainingWarning,
            )
    return network


def _cast(leaf: Any, dtype: np.dtype) -> jax.Array:
    """A copy, since JAX may share NumPy's memory."""
    wanted = np.result_type(dtype, 1j) if jnp.iscomplexobj(leaf) else dtype
    with working_in(dtype):
        return jnp.asarray(copied(leaf), wanted)


def _kept(leaf: Any) -> Any:
    """A copy whose dtype stays what it is, so that a count does not widen as it goes up."""
    return leaf.astype(leaf.dtype) if getattr(leaf, "weak_type", False) else copied(leaf)


def _is_python_float(leaf: object) -> bool:
    return isinstance(leaf, float | complex) and not is_array(leaf)


def _draws(network: JaxNetwork) -> list[int]:
    """The width in bits of each random draw in `apply`."""
    return [operation.params["bit_width"] for operation in network.operations("random_bits")]


def _refuse_callbacks_in_float64(network: JaxNetwork) -> None:
    """JAX may run a callback in another thread, which is outside our scope of float64."""
    callbacks = network.operations("pure_callback") + network.operations("io_callback")
    dtypes = {result.aval.dtype.name for each in callbacks for result in each.outvars}
    if dtypes & {"float64", "complex128", "int64"} and not has_float64_throughout():
        raise ValueError(
            "the network has a callback, which can return float64 only if JAX has that throughout: "
            'pass dtype="float32", or set jax.config.update("jax_enable_x64", True)'
        )


def _as_the_user_means_it(network: JaxNetwork, options: Options) -> Network:
    """Trains only what the filter or the library would, and nothing that a pass writes to."""
    _refuse_callbacks_in_float64(network)
    variables = network.whole(network.trained)
    if options.trainable is None:
        wanted = _trained_by_default(network, variables)
    else:
        answers = (library.select(options.trainable, variables) for library in libraries.imported())
        wanted = next(filter(None, answers), []) or selected(options.trainable, variables)
    leaves, written_at = list(network.variables.leaves), network.variables.written_at
    wanted = [flag and i not in written_at for i, flag in enumerate(wanted)]
    for i in np.flatnonzero(wanted).tolist():
        if _is_python_float(leaves[i]):
            leaves[i] = _cast(leaves[i], network.dtype)
        elif _is_integer(leaves[i]) and _acts_as_a_number(network, i):
            raise ValueError(
                f"the parameter {paths(variables)[i]!r} is an integer, which cannot be trained, "
                "and the outputs depend on it as on a number: make it a float, as in 1.0; or, to "
                "keep it fixed, leave it out with trainable=..."
            )
    trained_at = [i for i, leaf in enumerate(leaves) if wanted[i] and is_inexact(leaf)]
    if not trained_at:
        raise ValueError(
            f"no float array is left to train: trainable=... can name any of {paths(variables)}"
        )
    if trained_at == network.variables.trained_at:
        return network
    chosen = dataclasses.replace(network.variables, leaves=leaves, trained_at=trained_at)
    return network.with_variables(chosen)


def _trained_by_default(network: JaxNetwork, variables: PyTree) -> list[bool]:
    trace = network.call_on_own_arrays
    left_alone = [library.untrained(variables, trace) for library in libraries.imported()]
    return [not any(flags) for flags in zip(*left_alone, strict=True)]


def _is_integer(leaf: Any) -> bool:
    """Booleans are masks, and unsigned integers are keys or packed bits."""
    return type(leaf) is int or (is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.signedinteger))


def _acts_as_a_number(network: JaxNetwork, position: int) -> bool:
    """Whether the outputs would have a derivative in a leaf, if that were a float."""
    # A trace that fails may leave its precision on the user's arrays, so this one is in theirs.
    dtype = jax.dtypes.canonicalize_dtype(np.float64)
    leaves = [
        _cast(leaf, dtype) if i == position or is_inexact(leaf) else leaf
        for i, leaf in enumerate(network.variables.leaves)
    ]
    widened = network.with_variables(Variables(leaves, [position], seed=0, width=None))

    def change(direction: Leaves, x: PyTree) -> jax.Array:
        outputs, backward = jax.vjp(lambda at: widened.apply(at, widened.fixed, x), widened.trained)
        return jax.vjp(backward, outputs)[1]((direction,))[0]

    try:
        trace, _ = programs.trace_of(change, widened.trained, widened.input_shapes(network.points))
    except Exception:  # It is an index or a size, at which the user's code may raise anything.
        return False
    return programs.depends_on(trace, [0])


FRAMEWORK = Framework(JaxNetwork, JaxJacobian, _in_its_mode, _as_the_user_means_it)
