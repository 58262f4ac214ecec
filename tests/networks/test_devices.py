"""Devices and processes share a kernel's rows, and give one device's numbers."""

import functools
import json
import os
import socket
import subprocess
import sys

import jax
import models
import numpy as np
import pytest
import shared_rows
from cases import long
from jax.sharding import AxisType, PartitionSpec
from reference import assert_close, kernel
from shared_rows import apply, problem, results, sharded

import ntkspec as ns
from ntkspec.backend import hardware, placement, programs
from ntkspec.models.criterion import JaxCriterion
from ntkspec.spectral import sample
from ntkspec.tangents import gram, network, rows
from ntkspec.tangents.jax import jacobian


@functools.cache
def alone(points):
    params, x, y = problem(points)
    found = results(params, x, y)
    wide = jax.tree.map(np.float64, params)
    assert_close(found["kernel"], kernel(apply, wide, x))
    return found


def assert_same(found, wanted):
    for name in wanted:
        assert_close(found[name], wanted[name])


@pytest.fixture
def held(monkeypatch):
    """Gets the points of each array of rows that meets in a kernel, device by device."""
    seen, multiply = set(), jacobian.JaxJacobian.kernel

    def spy(self, left, right):
        seen.update(tuple(len(s.data) for s in a.addressable_shards) for a in left.arrays)
        return multiply(self, left, right)

    monkeypatch.setattr(jacobian.JaxJacobian, "kernel", spy)
    return seen


def test_devices_give_the_numbers_of_one_and_hold_equal_shares(cpus, held):
    found = results(*problem(), devices=cpus)
    assert held == {(6, 6, 6, 6)}
    assert_same(found, alone(22))


@pytest.mark.parametrize(
    ("is_current", "is_sharded", "kind"),
    [
        (True, True, AxisType.Explicit),
        long(True, False, AxisType.Explicit),
        long(False, True, AxisType.Explicit),
        long(True, True, AxisType.Auto),
        long(False, True, AxisType.Auto),
    ],
)
def test_the_users_mesh_is_found(is_current, is_sharded, kind, cpus, held):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=cpus)
    with jax.set_mesh(mesh if is_current else None):
        found = results(*(sharded(mesh, *problem()) if is_sharded else problem()))
        assert jax.sharding.get_mesh().empty != is_current
    assert held == {(6, 6, 6, 6)}
    assert_same(found, alone(22))


@pytest.mark.long
def test_a_model_may_name_the_axes_of_its_mesh(cpus):
    def constrained(params, x):
        return jax.lax.with_sharding_constraint(apply(params, x), PartitionSpec("data"))

    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Auto,), devices=cpus)):
        found = results(*problem(24), function=constrained)
    assert_same(found, alone(24))


@pytest.mark.long
@pytest.mark.usefixtures("broadcasting")
def test_a_module_that_was_made_under_a_mesh(cpus):
    nnx, x = models.import_nnx(), np.random.default_rng(0).normal(size=(6, 3))

    def made():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            nnx.Linear(3, 9, rngs=rngs), nnx.Dropout(0.1, deterministic=True, rngs=rngs)
        )

    with jax.set_mesh(jax.make_mesh((4,), ("data",), devices=cpus)):
        found = ns.empirical_kernel(made(), x)
    assert_close(found, ns.empirical_kernel(made(), x))


@pytest.mark.long
def test_shares_that_take_several_passes_and_blocks(cpus, held, monkeypatch):
    wanted = alone(45)
    held.clear()
    monkeypatch.setattr(network, "ACTIVATIONS_AT_ONCE", 700)
    monkeypatch.setattr(gram, "JACOBIAN_BYTES", 60_000)
    assert_same(results(*problem(45), devices=cpus), wanted)
    assert max(map(max, held)) < 45 / 4


@pytest.mark.long
@pytest.mark.parametrize("points", [8, 7])
def test_points_that_interact(points, cpus):
    def centred(params, x):
        return np.arange(1, len(x) + 1)[:, None] * (
            apply(params, x) - apply(params, x).mean(0)[None]
        )

    given = *problem(points), centred
    assert_same(results(*given, devices=cpus), results(*given))


@pytest.mark.long
@pytest.mark.parametrize("pair_cost", [-np.inf, np.inf])
def test_each_device_does_its_share_of_the_arithmetic(pair_cost, cpus, monkeypatch):
    """By the compiler's own count, of the programs for rows, blocks, products and the diagonal."""
    monkeypatch.setattr(rows, "PAIR_COST", pair_cost)
    monkeypatch.setattr(rows, "LOOKUP_COST", np.inf)
    monkeypatch.setattr(rows, "SMALL_LEAF", 0)
    monkeypatch.setattr(rows, "MOST_STRIPS", 1)
    counts, compiled, multiply = [], programs._executable, jacobian.JaxJacobian.kernel

    def counted(function):
        def call(*arrays):
            counts.append(function.lower(*arrays).compile().cost_analysis()["flops"])
            return function(*arrays)

        return call

    def spy(self, left, right):
        shared = self.mesh and jacobian._over.__wrapped__(self.mesh).kernel
        with jax.enable_x64(True):
            counted(shared or jax.jit(lambda one, _: rows.gram(one)))(left, None)
        return multiply(self, left, right)

    monkeypatch.setattr(programs, "_executable", lambda program: counted(compiled(program)))
    monkeypatch.setattr(jacobian.JaxJacobian, "kernel", spy)
    # The loss sees only the outputs, which are on the host, so its programs are not counted.
    monkeypatch.setattr(JaxCriterion, "_compiled", staticmethod(jax.jit))
    params, x, y = problem(256, width=32)
    for devices in (None, cpus):
        ns.empirical_kernel((params, apply), x, devices=devices)
        ns.curvature((params, apply), x, y, devices=devices)
    one, each_of_four = np.reshape(counts, (2, -1))
    assert len(one) > 3 and (each_of_four < 0.3 * one).all()


@pytest.mark.long
@pytest.mark.parametrize("is_current", [False, True])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_under_jit_the_points_own_sharding_counts(kind, is_current, cpus):
    mesh, wanted = jax.make_mesh((4,), ("data",), (kind,), devices=cpus), alone(24)["kernel"]
    params, x, _ = problem(24)
    x = jax.device_put(x, jax.NamedSharding(mesh, PartitionSpec("data")))
    with jax.set_mesh(mesh if is_current else None):
        found = jax.jit(lambda params, x: ns.empirical_kernel((params, apply), x))(params, x)
    assert_close(found, wanted, 1e-5)


def test_devices_are_refused_under_jit(cpus):
    params, x, _ = problem()
    with pytest.raises(ValueError, match="devices does not apply under jit"):
        jax.jit(lambda x: ns.empirical_kernel((params, apply), x, devices=cpus))(x)


def test_devices_share_the_matrix_of_a_kernel(cpus, monkeypatch):
    x, ntk, shapes, place = ns.Sphere(2).sample(602), ns.MLP(2).ntk, [], placement.place
    with pytest.warns(ns.SpectrumWarning, match="devices is not used"):
        wanted = ns.sample_spectrum(ntk, x, devices=cpus).eigenvalues[:4]

    def spy(*arguments):
        shapes.extend(shard.data.shape for shard in place(*arguments).addressable_shards)
        return place(*arguments)

    monkeypatch.setattr(sample, "DENSE_FOR_TOP", 0)
    monkeypatch.setattr(placement, "place", spy)
    assert_close(ns.sample_spectrum(ntk, x, top=4, devices=cpus).eigenvalues, wanted, 1e-9)
    assert shapes == 4 * [(151, 602)]


@pytest.mark.long
def test_two_processes_with_two_devices_each(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    commands = [[sys.executable, shared_rows.__file__, tmp_path / n, address, n] for n in "01"]
    workers = [subprocess.Popen(command, env=env) for command in commands]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for rank in "01":
        found = json.loads((tmp_path / rank).read_text())
        assert found["devices"] == 4 and len(found["results"]) == 3
        for result in found["results"]:
            assert_same(result, alone(24))


@pytest.mark.parametrize("points", [6, 400])
def test_a_tpu_makes_its_own_rows_for_gauss_newton(points, act_as, monkeypatch):
    """With fewer rows than parameters, and with more. Only their matrix goes to the host."""
    act_as("tpu")
    places, make = [], jacobian.JaxJacobian.rows

    def spy(*arguments):
        places.append(hardware.current())
        return make(*arguments)

    monkeypatch.setattr(jacobian.JaxJacobian, "rows", spy)
    x = ns.Sphere(2).sample(points)
    run = ns.gauss_newton(ns.MLP(1), x, x[:, 0], width=8, steps=2)
    ns.sample_spectrum(ns.MLP(1), x, width=8)
    assert run.losses[-1] < run.losses[0] and set(places) == {hardware.TPU}
