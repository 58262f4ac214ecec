"""Ctrl-C and errors go on, and carry the run so far."""

import sys

import numpy as np
import optax
import pytest
from cases import long_after

import ntkspec as ns
from ntkspec.training import driver, optax_run
from ntkspec.training.newton import gauss_newton

RNG = np.random.default_rng(0)
X = RNG.normal(size=(20, 2))
Y = np.sin(3 * X[:, 0])
MODEL = ns.standard_mlp(1, 8)
CALLS = {
    "train": lambda **how: ns.train(MODEL, X, Y, optimizer=optax.adam(0.01), **how),
    "gauss_newton": lambda **how: ns.gauss_newton(MODEL, X, Y, **how),
}


def assert_same(partial, whole):
    assert partial.status == "interrupted"
    np.testing.assert_allclose(partial.losses, whole.losses, rtol=1e-12)
    np.testing.assert_allclose(partial.predict(X), whole.predict(X), rtol=0, atol=1e-12)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("batch_size", [None, 8])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_an_exception_in_a_callback(call, batch_size, kind, tmp_path):
    def fail(step, _):
        if step == 6:
            raise kind

    settings = {"batch_size": batch_size, "test": (X[:5], Y[:5]), "test_every": 3}
    with pytest.raises(kind) as caught:
        call(steps=100, callback=fail, **settings)
    partial, whole = caught.value.run, call(steps=6, **settings)
    assert_same(partial, whole)
    np.testing.assert_allclose(partial.test_losses, whole.test_losses, rtol=1e-12)
    ns.save(partial, tmp_path / "run.npz")
    assert ns.load(tmp_path / "run.npz").status == "interrupted"


@pytest.mark.parametrize("call", long_after(1, CALLS.values()), ids=CALLS)
def test_ctrl_c_at_each_line_of_a_step_leaves_a_whole_run(call):
    files = {module.__file__ for module in (driver, optax_run, gauss_newton)}
    settings = {"test": (X[:5], Y[:5]), "test_every": 1}
    wholes, seen = {steps: call(steps=steps, **settings) for steps in (1, 2)}, []

    def run_until(line):
        """Ctrl-C comes at that line of those that follow the callback at step 1."""
        left = None

        def arm(step, _):
            nonlocal left
            seen.append(step)
            left = line if step == 1 else None

        def trace(frame, event, _):
            nonlocal left
            if event == "line" and left is not None and (left := left - 1) < 0:
                raise KeyboardInterrupt
            return trace if frame.f_code.co_filename in files else None

        sys.settrace(trace)
        try:
            call(steps=2, callback=arm, **settings)
        finally:
            sys.settrace(None)

    reached = set()
    for line in range(0, 200, 3):
        try:
            run_until(line)
            break
        except KeyboardInterrupt as error:
            assert_same(error.run, wholes[error.run.steps])
            reached.add(error.run.steps)
    assert reached == {1, 2}


def test_an_interrupted_sweep_keeps_its_finished_runs():
    def data(degree, seed):
        if degree == 2:
            raise KeyboardInterrupt
        return X, X[:, 0]

    model = np.zeros(2), lambda w, x: x @ w
    with pytest.raises(KeyboardInterrupt) as caught:
        ns.sweep(model, data, [1, 2, 3], optimizer=optax.sgd(0.3), steps=100)
    assert caught.value.run.status.ravel().tolist() == ["interrupted", "interrupted", "converged"]
