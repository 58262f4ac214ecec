"""All that is made of a network's rows, beside its whole Jacobian."""

import numpy as np
from reference import assert_close

import ntkspec as ns
from ntkspec.models import inputs, libraries
from ntkspec.models.model import Options
from ntkspec.tangents import rows
from ntkspec.tangents.building import build
from ntkspec.tangents.gram import TangentGram
from ntkspec.tangents.outer import Factored


def gram_of(model, x):
    return TangentGram([build(libraries.adopt(model), x, Options())])


def factored_leaves(model, x):
    pieces = gram_of(model, x).linearisation.jacobian.row_shapes().pieces
    return sum(isinstance(piece, Factored) for piece in pieces)


def assert_rows_are(model, x, jacobian):
    """The kernel, also towards other points, its diagonal under a preconditioner, and Jᵀ·values."""
    rng, gram, points = np.random.default_rng(0), gram_of(model, x), inputs.count(x)
    outputs, kernel = gram.size // points, jacobian @ jacobian.T
    assert_close(gram.matrix(), kernel)
    values = rng.normal(size=gram.size)
    assert_close(rows.flattened(gram.vjp(values)), values @ jacobian)  # By the rows that it kept.
    assert_close(ns.empirical_kernel(model, x, inputs.take(x, slice(3))), kernel[:, : 3 * outputs])

    u = rng.normal(size=(points, 2, outputs))
    squares = np.einsum("nko,nop->nkp", u, jacobian.reshape(points, outputs, -1)) ** 2
    scales = [rng.random(leaf.shape) for leaf in gram.networks[0].trained]
    scaled = gram.with_state(gram.networks[0].fixed, scales)
    assert_close(gram.squares(0, u), squares.sum(axis=2))
    assert_close(scaled.squares(0, u), squares @ rows.flattened(scales))
