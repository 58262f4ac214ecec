"""Runs side by side give what they give alone, and leave few lanes idle."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ntkspec as ns
from ntkspec.training.lanes import Lanes

CIRCLE = ns.Sphere(1)
RATE, TOLERANCE = 0.5, 0.05
# A linear model whose only eigenvalue is the square of its input, so that any length can be set.
LINEAR = ({"w": np.zeros(1)}, lambda params, x: x @ params["w"])


@pytest.fixture
def chunks(monkeypatch):
    """Gets (lanes, lanes with a run, steps) for every chunk of steps."""
    seen, advance = [], Lanes.advance

    def spy(self, count):
        taken, ended = advance(self, count)
        seen.append((self.size, len(self.live), taken))
        return taken, ended

    monkeypatch.setattr(Lanes, "advance", spy)
    return seen


def sweep_of(lengths, network=LINEAR, **settings):
    def data(k, seed):
        eigenvalue = (1 - TOLERANCE ** (1 / (lengths[k] - 0.5))) / RATE
        return np.full((2, 1), eigenvalue**0.5), np.ones(2)

    settings = {"optimizer": optax.sgd(RATE), "steps": 10_000, **settings}
    return ns.sweep(network, data, range(len(lengths)), **settings)


def spread(runs, order):
    lengths = np.geomspace(100, 2000, runs).round()
    shuffled = np.random.default_rng(0).permutation(lengths)
    return {"rising": lengths, "falling": lengths[::-1], "shuffled": shuffled}[order]


def useful_share(lengths, chunks):
    return lengths.sum() / sum(lanes * steps for lanes, _, steps in chunks)


@pytest.mark.parametrize("order", ["rising", "falling", "shuffled"])
@pytest.mark.parametrize("batch", [2, 3, 8])
def test_most_lane_steps_are_useful(batch, order, chunks):
    lengths = spread(4 * batch, order)
    np.testing.assert_array_equal(sweep_of(lengths, runs_at_once=batch).steps[:, 0], lengths)
    assert chunks[0][0] == batch and 0.8 <= useful_share(lengths, chunks) <= 1


def test_the_same_on_four_devices(chunks, cpus):
    lengths = spread(32, "rising")
    np.testing.assert_array_equal(
        sweep_of(lengths, runs_at_once=2, devices=cpus).steps[:, 0], lengths
    )
    assert chunks[0][0] == 8 and 0.8 <= useful_share(lengths, chunks) <= 1


@pytest.mark.parametrize("devices", [1, 2])
def test_the_batch_shrinks_around_a_straggler(devices, chunks, cpus):
    lengths = np.array([20, 30, 3000, 40, 50, 60, 70, 80])
    result = sweep_of(lengths, runs_at_once=100, devices=cpus[:devices])
    np.testing.assert_array_equal(result.steps[:, 0], lengths)
    assert (chunks[0][0], chunks[-1][0]) == (8, devices)


def test_runs_that_end_at_once_diverge_or_reach_the_cap_leave_the_others_alone():
    inputs, targets = [1, 1, 1e3, 0, 0.5, 1, 1e30], [1, 0, 1, 1, 1, 0, 1]

    def data(k, seed):
        return np.full((2, 1), float(inputs[k])), np.full(2, float(targets[k]))

    for batch in (1, 3):
        result = ns.sweep(
            LINEAR, data, range(7), optimizer=optax.sgd(RATE), steps=50, runs_at_once=batch
        )
        np.testing.assert_array_equal(result.steps[:, 0], [5, 0, np.nan, np.nan, 23, 0, np.nan])
        assert result.status[[2, 3, 6], 0].tolist() == ["diverged", "step_cap", "diverged"]


@pytest.mark.long
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam(optax.linear_schedule(0.3, 0.01, 100)),
        optax.chain(optax.add_noise(1e-4, 0.5, jax.random.key(0)), optax.sgd(4.0)),
    ],
    ids=["schedule", "keys"],
)
def test_each_run_has_its_own_optimiser_state_and_points(optimizer):
    def data(k, seed):
        x = CIRCLE.sample(40, seed)
        x[: 3 * k] = x[0]  # The circle engine needs more halvings for each later run.
        return x[::-1], CIRCLE.harmonic(4 - k // 2, x[::-1])

    settings = {"width": 64, "optimizer": optimizer, "steps": 300, "tolerance": 0.6}
    alone = [
        [
            ns.train(ns.TwoLayerReLU(), *data(6 - k, seed), seed=seed, **settings).steps
            for seed in (0, 1)
        ]
        for k in (1, 3, 6)
    ]
    together = ns.sweep(
        ns.TwoLayerReLU(),
        lambda k, s: data(6 - k, s),
        [1, 3, 6],
        [0, 1],
        runs_at_once=2,
        **settings,
    )
    np.testing.assert_array_equal(together.steps, alone)


def test_empty_parameters_on_several_devices(cpus):
    """JAX 0.11.2 crashes the process on an empty array that is split over devices."""
    network = (
        {"w": np.zeros(1), "none": np.zeros(0)},
        lambda p, x: x @ p["w"] + jnp.sum(p["none"]),
    )
    lengths = np.arange(10, 20)
    np.testing.assert_array_equal(sweep_of(lengths, network, devices=cpus).steps[:, 0], lengths)


def test_bad_data_late_in_a_sweep_loses_no_finished_run(tmp_path):
    def data(k, seed):
        return np.ones((2, 1)), np.ones(2 + (k == 0))

    path = tmp_path / "sweep.json"
    with pytest.raises(ValueError, match="y"):
        ns.sweep(
            LINEAR,
            lambda k, s: data(abs(k - 1), s),
            [3, 2, 1],
            optimizer=optax.sgd(RATE),
            steps=9,
            runs_at_once=2,
            checkpoint=path,
        )
    assert [run[0] for run in json.loads(path.read_text())["runs"]] == [0, 1]
