"""From any of the things that stand for a kernel on points to a `Gram`, at the public call."""

import reprlib
from typing import Any

import numpy as np
from jax.sharding import Mesh

from ntkspec.backend.arrays import PyTree
from ntkspec.backend.precision import training_dtype
from ntkspec.boundary import arguments
from ntkspec.kernels.foreign import GETS, FunctionGram, MatrixGram
from ntkspec.kernels.gram import Gram
from ntkspec.kernels.kernel import Kernel
from ntkspec.kernels.pairs import KernelGram, Pairs
from ntkspec.kernels.torus import TorusKernel
from ntkspec.models import libraries
from ntkspec.models.model import Options
from ntkspec.objective import terms
from ntkspec.tangents.building import build
from ntkspec.tangents.gram import TangentGram


def is_finite(network: object, x: object) -> bool:
    """Whether a call's first two arguments are a finite network with points, or with terms."""
    return terms.find(x) is not None or libraries.find(network) is not None


def require_get(get: object, kind: str, what: str) -> None:
    """Refuses a `get` that asks for another kernel than the `kind` that `what` is."""
    if get is not None and arguments.choice("get", get, GETS) != kind:
        raise ValueError(
            f"get={get!r} chooses between the two kernels of a kernel_fn, and does not apply to "
            f"{what}: leave it out, or pass the kernel that you mean"
        )


def gram_of(
    kernel: Any,
    x: PyTree,
    get: object = None,
    options: Options | None = None,
    default: str = "ntk",
    mesh: Mesh | None = None,
) -> Gram:
    """The operator of anything but terms. A finite network is built with the `options`.

    `default` is what the call takes of a `kernel_fn` if there is no `get`. A `mesh` shares a
    finite network's points.
    """
    options, wanted = options or Options(), arguments.choice("get", get or default, GETS)
    model = libraries.find(kernel)
    is_matrix = model is None and not callable(kernel)
    if is_matrix and np.ndim(kernel) < 2:
        raise TypeError(
            f"kernel={reprlib.repr(kernel)} must be a network, its .ntk or .nngp, another Kernel, "
            "a kernel_fn from ns.stax, a function k(x1, x2), or a matrix"
        )
    if is_matrix and x is not None:
        raise TypeError("a matrix is the Gram matrix already: pass it without x")
    if not is_matrix and x is None:
        raise TypeError("x is missing: only a matrix needs no points")
    if model is not None:
        if model.is_built_in and options.width is None:
            raise TypeError(
                f"{model.name} is a network: pass its .ntk or .nngp, or width=... for its "
                "empirical kernel"
            )
        require_get(get, "ntk", "a finite network")
        return TangentGram([build(model, x, options)], mesh=mesh)
    if options.dtype is not None and training_dtype(options.dtype) != np.float64:
        raise ValueError("dtype applies to a finite network: a kernel is always in float64")
    arguments.refuse(
        "applies to a finite network, and not to a kernel",
        width=options.width,
        trainable=options.trainable,
    )
    gram: Gram
    if is_matrix:
        gram = MatrixGram(kernel)
    elif isinstance(kernel, Kernel):
        gram = KernelGram(Pairs.of(kernel.profile(), x))
    elif isinstance(kernel, TorusKernel):
        gram = KernelGram(kernel.pairs(x), name=kernel.name, features=kernel.encoding.features)
    else:
        gram = FunctionGram(kernel, x, wanted)
    require_get(get, gram.get or default, gram.name)
    return gram
