"""The linear problem behind the files in this folder."""

import numpy as np
import optax

import ntkspec as ns

X = ns.Sphere(1).grid(8)[0]
PARAMS = {"w": np.array([0.5, -1.0])}
SCHEDULE, WEIGHT_DECAY, STEPS = optax.linear_schedule(0.2, 0.1, 20), 0.01, 20


def line(params, x):
    return x @ params["w"]


TERMS = {
    "inside": ns.Term(line, X, np.arange(8.0)),
    "edge": ns.Term(line, 2 * X[:2], 1.0, weight=0.5),
}
HELD_OUT = {"new": ns.Term(line, 3 * X[:3], 2.0)}
