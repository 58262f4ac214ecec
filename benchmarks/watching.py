"""A `KernelMonitor`'s records: their errors, their cost, and their memory."""

import gc
from typing import Any

import jax
import numpy as np
import optax

import ntkspec as ns
from benchmarks.harness import Row, peak_memory, resident_gb, seconds
from benchmarks.rates import NETWORKS, digits
from ntkspec.models import libraries
from ntkspec.models.model import Options
from ntkspec.tangents.building import build
from ntkspec.tangents.gram import TangentGram

POINTS, STEPS, RECORDS = 300, 400, 1000
SOFTMAX = {"loss": "cross_entropy"}


def _exact(network: Any, x: np.ndarray, labels: np.ndarray, first: np.ndarray | None) -> Row:
    """The series, and the kernel."""
    (params, apply), kernel = network, ns.empirical_kernel(network, x)
    p = np.array(jax.nn.softmax(apply(params, x)), float)
    roots = np.sqrt(p)[:, None, :] * (np.eye(p.shape[1]) - p[:, :, None])
    curved = np.einsum("iac,iajb,jbd->icjd", roots, kernel, roots, optimize=True) / len(x)
    values = np.linalg.eigvalsh(curved.reshape(p.size, p.size))
    centred = kernel - kernel.mean(axis=0)
    centred -= centred.mean(axis=2, keepdims=True)
    y = np.eye(p.shape[1])[labels]
    y -= y.mean(axis=0)
    return {
        "top": values[-1],
        "trace": values.sum(),
        "alignment": np.einsum("ia,iajb,jb", y, centred, y)
        / np.linalg.norm(centred)
        / np.sum(y**2),
        "drift": np.nan
        if first is None
        else np.linalg.norm(kernel - first) / np.linalg.norm(first),
        "kernel": kernel,
    }


def errors(name: str) -> list[Row]:
    """The worst of five records along a run of Adam."""
    network, (x, labels), path = NETWORKS[name], digits(), {}
    settings = {"optimizer": optax.adam(3e-3), "steps": STEPS, "batch_size": 32}
    ns.train(
        network, x, labels, callback=path.__setitem__, test_every=STEPS // 4, **settings, **SOFTMAX
    )
    x, labels, exact = x[:POINTS], labels[:POINTS], list[Row]()
    watch = ns.KernelMonitor(network, x, labels, **SOFTMAX)
    for step, params in path.items():
        watch.record(step, params)
        exact.append(_exact((params, network[1]), x, labels, exact[0]["kernel"] if exact else None))
    gaps = {
        key: getattr(watch, key) / [own[key] for own in exact] - 1 for key in list(exact[0])[:-1]
    }
    return [{"network": name, **{key: f"{np.nanmax(abs(own)):.1%}" for key, own in gaps.items()}}]


def cost(name: str, points: int) -> list[Row]:
    """The digits are repeated to make more points."""
    (init, apply), (x, labels) = NETWORKS[name], digits()
    x, labels, params = (
        np.resize(x, (points, 64)),
        np.resize(labels, points),
        init(jax.random.key(0)),
    )
    watch = ns.KernelMonitor((params, apply), x, labels, **SOFTMAX)
    first = seconds(lambda: watch.record(0, params))
    gram = TangentGram([build(libraries.adopt((params, apply)), x, Options())])
    product = seconds(lambda: gram.matmat(np.ones((gram.size, 10))), 3) / 10
    later = seconds(lambda: watch.record(1, params), 3)
    times = {"first s": first, "later s": later, "in products": later / product}
    return [{"network": name, "rows": gram.size, **times, **peak_memory()}]


def memory() -> list[Row]:
    (init, apply), (x, labels) = NETWORKS["MLP"], digits()
    params, row = init(jax.random.key(0)), {}
    watch = ns.KernelMonitor((params, apply), x[:20], labels[:20], **SOFTMAX)
    for step in range(1, RECORDS + 1):
        watch.record(step, params)
        if step in (10, RECORDS // 2, RECORDS):
            gc.collect()
            row[f"MB at {step:,}"] = 1e3 * resident_gb()
    return [row]


GROUPS = {
    "watch": (
        f"The largest error of a record on {POINTS} digits",
        [(errors, own) for own in NETWORKS],
    ),
    "watch-cost": (
        "The cost of a record",
        [(cost, "MLP", POINTS), (cost, "CNN", POINTS), (cost, "MLP", 6000)],
    ),
    "watch-memory": (f"{RECORDS:,} records on 20 digits", [(memory,)]),
}
