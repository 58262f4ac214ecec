"""The one place that loads neural-tangents.

Its `__init__` imports TensorFlow and JAX internals that no longer exist, while its `stax` needs
neither. So the installed folder is registered as an empty package under a private name, and
`stax` is imported from that, unmodified.
"""

import contextlib
import dataclasses
import importlib
import importlib.machinery
import importlib.util
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from ntkspec.backend.arrays import Array, Scalar
from ntkspec.kernels.functions import safe_root

# neural-tangents is loaded at run time, so its own types cannot be named.
Covariances: TypeAlias = Any  # its `Kernel`: what passes from layer to layer
KernelFn: TypeAlias = Callable[..., Any]
Layer: TypeAlias = tuple[Callable[..., Any], Callable[..., Any], KernelFn]

_ALIAS = "_ntkspec_neural_tangents"


def _load_stax() -> Any:
    if "neural_tangents.stax" in sys.modules:  # The user has got it to import: two would not mix.
        return sys.modules["neural_tangents.stax"]
    installed = importlib.util.find_spec("neural_tangents")
    if installed is None or installed.submodule_search_locations is None:
        raise ImportError("ntkspec needs neural-tangents: pip install neural-tangents==0.6.5")
    spec = importlib.machinery.ModuleSpec(_ALIAS, loader=None, is_package=True)
    spec.submodule_search_locations = list(installed.submodule_search_locations)
    sys.modules.setdefault(_ALIAS, importlib.util.module_from_spec(spec))
    with warnings.catch_warnings():
        # Newer Pythons object to the backslashes in its docstrings.
        warnings.simplefilter("ignore", SyntaxWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        return importlib.import_module(f"{_ALIAS}.stax")


stax = _load_stax()


def kernel_layer(kernel_fn: KernelFn) -> Layer:
    """A layer that only serves to change a kernel."""
    init_fn, apply_fn, _ = stax.Identity()
    return init_fn, apply_fn, kernel_fn


def summed(*branches: Layer) -> Layer:
    """A layer that adds up independent branches. Build and call it inside `trusted`."""
    return stax.serial(stax.FanOut(len(branches)), stax.parallel(*branches), stax.FanInSum())


@contextlib.contextmanager
def trusted() -> Iterator[None]:
    """Silences the reminder that summed branches must be independent, and allows broadcasting."""
    with warnings.catch_warnings(), jax.numpy_rank_promotion("allow"):
        warnings.filterwarnings("ignore", "`FanIn` layers assume independent inputs")
        with jax.default_matmul_precision("highest"):
            yield


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Names the cause of the error that layers from two copies of neural-tangents end in."""
    try:
        yield
    except ZeroDivisionError as error:
        if sys.modules.get("neural_tangents.stax", stax) is stax:
            raise
        raise ValueError(
            "this network seems to mix layers of ns.stax with those of your own import of "
            "neural_tangents, which is a second copy: take all of them from one"
        ) from error


def at_cosines(
    kernel_fn: KernelFn,
    t: Array,
    get: str | tuple[str, ...] | None,
    input_dim: int = 2,
    radius: Scalar = 1.0,
) -> Any:
    """Calls `kernel_fn` on one point and a row of others, at the cosines `t` from it."""
    sine = safe_root(jnp.asarray((1 - t) * (1 + t)))
    others = jnp.pad(jnp.stack([t, sine], axis=1), ((0, 0), (0, input_dim - 2)))
    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
        return kernel_fn(radius * jnp.eye(1, input_dim, dtype=t.dtype), radius * others, get)


def at_ends(kernel_fn: KernelFn, get: str, input_dim: int, radius: Scalar) -> jax.Array:
    """K(−1) and K(1), from covariances that equal the variances to the last bit.

    Call it outside jit, whose fused multiply-adds would part them again.
    """
    signs = jnp.array([-1.0, 1.0])
    k = at_cosines(stax.Identity()[2], signs, None, input_dim, radius)
    k = k.replace(nngp=k.cov1 * signs[None], cov2=k.cov1 * signs**2)
    # A kernel_fn from another copy of neural-tangents knows only that copy's class.
    own_class = type(jax.eval_shape(lambda: at_cosines(kernel_fn, signs, None, input_dim, radius)))
    fields = {field.name: getattr(k, field.name) for field in dataclasses.fields(k)}
    return kernel_fn(own_class(**fields), get=get)[0]


def integrates_numerically(kernel_fn: KernelFn) -> bool:
    """Whether a `kernel_fn` holds an `ElementwiseNumerical` layer, found by its Gauss rule."""
    pending: list[Any] = [kernel_fn]
    seen = set()
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, list | tuple):
            pending.extend(item)
        elif hasattr(item, "__code__"):
            if "quad_points" in item.__code__.co_freevars:
                return True
            for cell in item.__closure__ or ():
                try:
                    pending.append(cell.cell_contents)
                except ValueError:
                    continue
        elif hasattr(item, "__wrapped__"):
            pending.append(item.__wrapped__)
    return False
