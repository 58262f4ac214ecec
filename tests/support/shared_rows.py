"""Calls that share their rows, which tests repeat on one device, on four and in processes."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import ntkspec as ns


def problem(points=22, width=8):
    """An embedding, a convolution and a dense layer, on points that four devices do not divide."""
    rng = np.random.default_rng(0)
    shapes = {"table": (40, width), "filter": (3, width, width), "head": (width, 2)}
    params = {name: rng.normal(size=shape).astype(np.float32) / 3 for name, shape in shapes.items()}
    return params, rng.integers(40, size=(points, 4)), rng.normal(size=(points, 2))


def apply(params, tokens):
    hidden = jax.lax.conv_general_dilated(
        params["table"][tokens], params["filter"], (1,), "SAME", None, None, ("NWC", "WIO", "NWC")
    )
    return jnp.tanh(hidden).mean(axis=1) @ params["head"]


def results(params, x, y, function=apply, **where):
    model = params, function
    curvature = ns.curvature(model, x, y, **where)
    found = {
        "kernel": ns.empirical_kernel(model, x, **where),
        "towards others": ns.empirical_kernel(model, x, problem(points=3)[1], **where),
        "curvature": [curvature.top, curvature.trace],
        "spectrum": ns.sample_spectrum(model, x, top=5, **where).eigenvalues,
        "of terms": ns.sample_spectrum(params, [ns.Term(function, x)], top=5, **where).eigenvalues,
        "a step": ns.gauss_newton(model, x, y, steps=1, damping=1, **where).losses,
    }
    return {name: np.asarray(value).tolist() for name, value in found.items()}


def sharded(mesh, params, x, y):
    """The points along the mesh's first axis, and the table too."""

    def placed(array, *spec):
        sharding = NamedSharding(mesh, PartitionSpec(*spec))
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

    axis = mesh.axis_names[0]
    params = {
        name: placed(leaf, axis if name == "table" else None) for name, leaf in params.items()
    }
    with jax.enable_x64(True):
        y = placed(y, axis)
    return params, placed(x, axis), y


if __name__ == "__main__":
    path, address, rank = sys.argv[1:]
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    given = problem(points=24)
    found = [results(*given, devices=jax.devices()), results(*sharded(mesh, *given))]
    with jax.set_mesh(mesh):
        found.append(results(*sharded(mesh, *given)))
    with open(path, "w") as file:
        json.dump({"devices": jax.device_count(), "results": found}, file)
