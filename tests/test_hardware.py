"""The branches that are taken off the CPU, with a CPU standing in."""

import re
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest
from scipy import linalg, stats

import ntkspec as ns
from ntkspec.backend import hardware, programs
from ntkspec.boundary import memory
from ntkspec.kernels import pairs
from ntkspec.models import libraries
from ntkspec.models.model import Options
from ntkspec.objective.objective import Objective, Recipe
from ntkspec.spectral import sample
from ntkspec.spectral.operators import gram_of
from ntkspec.tangents.building import build
from ntkspec.tangents.jax.network import JaxNetwork
from ntkspec.training import optax_run
from ntkspec.training.lanes import Lanes
from ntkspec.training.loop import CHUNK, STRIDE
from ntkspec.training.optax_run import Training
from ntkspec.training.plan import OptaxPlan

NET, SPHERE = ns.TwoLayerReLU(), ns.Sphere(2)
X = SPHERE.sample(40)
SETTINGS = {"width": 2000, "optimizer": optax.sgd(5.0), "steps": 30}


@pytest.fixture
def lanes(monkeypatch):
    """Gets the number of lanes of each loop."""
    seen, make = [], Lanes.__init__
    monkeypatch.setattr(Lanes, "__init__", lambda *args: seen.append(args[-1]) or make(*args))
    return seen


def objective_of(net, x, width):
    return Objective.of(
        build(libraries.adopt(net), x, Options(width=width)), x[:, 0], None, Recipe()
    )


def sweep(**changes):
    settings = {**SETTINGS, "tolerance": 0.2, **changes}
    return ns.sweep(NET, lambda k, _: (X, SPHERE.harmonic(k, X)), [0, 1], range(3), **settings)


@pytest.mark.parametrize(
    ("platform", "engines"),
    [
        ("cpu", ["circle", "blocked", "blocked"]),
        ("gpu", ["circle", "masked", "blocked"]),
        ("tpu", ["circle", "blocked", "blocked"]),
    ],
)
def test_the_default_engine_by_device_and_dimension(platform, engines, act_as):
    act_as(platform)
    for d, engine in zip((1, 2, 9), engines, strict=True):
        objective = objective_of(NET, ns.Sphere(d).sample(4), width=8)
        plan = OptaxPlan(optax.sgd(1.0), steps=1)
        assert Training(objective, plan).engine.name == engine
        assert Training(objective, plan, devices=jax.devices("cpu")).engine.name != "masked"


@pytest.mark.parametrize(
    "end", [0, 1, 17, 17 + STRIDE - 1, 17 + STRIDE, 17 + STRIDE + 1, 17 + 3 * STRIDE + 5, 100]
)
def test_strides_stop_at_the_very_step(end, act_as, monkeypatch):
    """The chunks end at steps 1, 17 and 100. A run may end anywhere in a stride, or after all."""
    monkeypatch.setattr(optax_run, "FEWEST_STEPS", CHUNK)
    monkeypatch.setattr(optax_run, "LONGEST_SECONDS", 1e9)
    optimizer = optax.sgd(0.1, momentum=0.5)
    settings = {"width": 50, "optimizer": optimizer, "engine": "blocked", "probes": X[:, :2].T}
    act_as("cpu")
    single = ns.train(NET, X, X[:, 0], steps=end, **settings)
    act_as("gpu")
    target_loss = single.losses[-1] * (1 + 1e-9 if end < 100 else 0.5)
    strided = ns.train(NET, X, X[:, 0], steps=100, target_loss=target_loss, **settings)
    assert strided.steps == end and strided.converged == (end < 100)
    np.testing.assert_allclose(strided.losses, single.losses, rtol=1e-12)
    np.testing.assert_allclose(strided.projections, single.projections, rtol=0, atol=1e-12)
    np.testing.assert_allclose(strided.params.w, single.params.w, rtol=0, atol=1e-12)


def test_a_stride_does_not_step_over_a_passing_dip(act_as):
    settings = {"width": 50, "optimizer": optax.sgd(0.02, momentum=0.995), "steps": 100}
    act_as("cpu")
    losses = ns.train(NET, X, np.ones(40), **settings).losses
    dip = int(np.argmax(np.diff(losses) > 0))
    assert 17 < dip < 17 + STRIDE
    act_as("gpu")
    run = ns.train(NET, X, np.ones(40), target_loss=losses[dip] * (1 + 1e-9), **settings)
    assert run.steps == dip


@pytest.mark.long
def test_a_gpu_takes_as_many_runs_as_fit(act_as, lanes):
    found = []
    for platform, free in [("cpu", None), ("gpu", 80e9), ("gpu", 8e6), ("gpu", 2e6)]:
        act_as(platform, free)
        found.append(sweep().steps)
    assert lanes[0] == lanes[3] == 1 and lanes[1] == 6 and 1 < lanes[2] < 6
    assert np.isfinite(found).all() and (found == found[0]).all()


def test_small_runs_get_more_lanes_than_large_ones(act_as):
    act_as("gpu", 80e9)
    assert [hardware.lanes_for(size) for size in (1e3, 2**26, 1e10)] == [512, 32, 1]


@pytest.mark.long
def test_a_gpu_measures_the_degrees_side_by_side(act_as, lanes):
    decays = []
    for platform in ("cpu", "gpu"):
        act_as(platform)
        decays.append(ns.measure_decay(NET, ns.Sphere(1), [2, 3, 5], width=4096, n=64, steps=50))
    assert lanes == [1, 3]
    np.testing.assert_allclose(decays[0].measured, decays[1].measured, rtol=0, atol=1e-9)
    assert decays[0].kernel_drift == pytest.approx(decays[1].kernel_drift)


def test_free_memory_is_the_devices_own(monkeypatch):
    card = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 60e9, "bytes_in_use": 45e9})
    card.device_kind = "Card 9"
    monkeypatch.setattr(hardware, "default_device", lambda: card)
    memory.require(14e9, "this", "wait", hardware.room())
    with pytest.raises(
        ValueError, match=r"this would need about 16 GB.*Card 9.*15 GB free.*: wait"
    ):
        memory.require(16e9, "this", "wait", hardware.room())


@pytest.mark.parametrize(
    ("call", "fix"),
    [
        (lambda: ns.train(NET, X, X[:, 0], **{**SETTINGS, "width": 10**6}), "lower the width"),
        (lambda: ns.train(ns.MLP(1), X.repeat(99, 0), np.ones(3960), **SETTINGS), "fewer points"),
        (
            lambda: ns.train(ns.MLP(1), X.repeat(99, 0), np.ones(3960), batch_size=999, **SETTINGS),
            "fewer points",
        ),
        (lambda: sweep(runs_at_once=6), "lower runs_at_once"),
    ],
)
def test_what_the_device_cannot_hold_is_refused(call, fix, act_as):
    act_as("gpu", 3e6)
    with pytest.raises(ValueError, match=rf"would need about [\d.]+ GB.*0.003 GB free.*{fix}"):
        call()


@pytest.mark.long
@pytest.mark.parametrize(
    ("net", "d", "width", "engine"),
    [
        (NET, 1, 50_000, "circle"),
        (NET, 2, 9000, "blocked"),
        (NET, 2, 9000, "masked"),
        (ns.MLP(3), 2, 200, "dense"),
    ],
)
def test_a_runs_size_is_about_what_the_compiler_allots(net, d, width, engine):
    with hardware.on_host():
        objective = objective_of(net, ns.Sphere(d).sample(400), width)
        job = Training(objective, OptaxPlan(optax.adam(0.1), steps=1), engine_name=engine)
        loop, problem = job.loop, job.problem(job.loop)
        with loop.working():
            state = jax.eval_shape(loop._state_at, problem.data.start)
            lowered = jax.jit(loop._advance).lower(problem, state, np.uint32(1), [None])
            found = lowered.compile().memory_analysis()
    total = found.argument_size_in_bytes + found.output_size_in_bytes + found.temp_size_in_bytes
    assert 1 / 3 < loop.size(problem) / total < 3


@pytest.fixture
def products(monkeypatch):
    """Gets the precisions of the matrix products in each compiled loop."""
    seen, compiled = [], programs._executable

    def spy(program):
        equations = list(programs.equations(program.trace))
        if any(each.primitive.name == "while" for each in equations):
            dots = [each for each in equations if each.primitive.name == "dot_general"]
            seen.append({"HIGHEST" in str(dot.params["precision"]) for dot in dots})
        return compiled(program)

    monkeypatch.setattr(programs, "_executable", spy)
    return seen


@pytest.mark.parametrize("batch_size", [None, 8])
def test_products_are_fast_only_on_request(batch_size, products):
    settings = {"width": 8, "optimizer": optax.sgd(0.1), "steps": 2, "dtype": "float32"}
    spellings = [
        {},
        {"precision": jax.lax.Precision.HIGHEST},
        {"precision": "fast"},
        {"precision": "default"},
    ]
    for precision in spellings:
        ns.train(
            ns.MLP(2), X, X[:, 0], batch_size=batch_size, center=False, **settings, **precision
        )
    assert products == [{True}, {True}, {False}, {False}]


def test_held_out_losses_keep_all_their_digits(monkeypatch):
    seen, apply = [], JaxNetwork.apply

    def spy(self, *given):
        seen.append((self.points, jax.config.jax_default_matmul_precision))
        return apply(self, *given)

    monkeypatch.setattr(JaxNetwork, "apply", spy)
    settings = {"width": 8, "optimizer": optax.sgd(0.1), "steps": 2, "dtype": "float32"}
    ns.train(ns.MLP(1), X, X[:, 0], test=(X[:5], X[:5, 0]), precision="fast", **settings)
    assert set(seen) == {(40, "default"), (5, "highest")}


@pytest.mark.long
def test_sweeps_and_decays_take_the_precision(products, tmp_path, act_as):
    act_as("cpu")
    path = tmp_path / "sweep.json"
    sweep(dtype="float32", precision="fast", checkpoint=path)
    assert products[-1] == {False}
    with pytest.raises(FileExistsError, match="precision was 'fast'"):
        sweep(dtype="float32", checkpoint=path)
    ns.measure_decay(NET, SPHERE, [1], width=4096, steps=3, dtype="float32", precision="fast")
    assert products[-1] == {False, True}  # The projections keep all their digits.


def test_fast_products_need_float32_and_count_as_rounding(act_as):
    act_as("gpu")
    with pytest.raises(ValueError, match="dtype='float32'"):
        ns.train(NET, X, X[:, 0], precision="fast", **SETTINGS)
    with pytest.raises(ValueError, match=re.escape("choose from full, fast")):
        ns.train(NET, X, X[:, 0], precision="quick", **SETTINGS)
    settings = {**SETTINGS, "dtype": "float32", "precision": "fast"}
    ns.train(NET, X, 0.01 * X[:, 0], **settings)  # The masked engine's products are exact.
    with pytest.warns(ns.TrainingWarning, match="rounding shows.*precision='full'"):
        ns.train(NET, X, 0.01 * X[:, 0], engine="dense", **settings)


@pytest.mark.long
@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (ns.MLP(2, b_std=0.1).ntk, {}),
        (lambda a, b: np.exp(a @ b.T), {}),
        (ns.MLP(1, outputs=2), {"width": 50}),
    ],
    ids=["kernel", "function", "network"],
)
def test_a_gpu_factorises_by_itself(kernel, options, act_as, monkeypatch):
    x, weights = np.vstack([X, X[:2], -X[:1]]), np.arange(1.0, 44)
    monkeypatch.setattr(pairs, "TILE", 16)
    act_as("cpu")
    matrix = gram_of(kernel, x, options=Options(**options)).matrix()
    root = np.repeat(weights / weights.sum(), len(matrix) // 43) ** 0.5
    weighted = root[:, None] * matrix * root
    exact = linalg.eigvalsh(weighted)[::-1]
    y = np.sin(np.arange(len(matrix)))
    density = stats.multivariate_normal(cov=matrix + 0.1 * np.eye(len(y))).logpdf(y)

    act_as("gpu")
    for name in ("eigh", "eigvalsh", "cholesky"):
        monkeypatch.delattr(linalg, name)
    for top in (None, 5):
        s = ns.sample_spectrum(kernel, x, weights=weights, top=top, **options)
        np.testing.assert_allclose(s.estimates, exact[:top], rtol=0, atol=1e-13)
        np.testing.assert_allclose(
            weighted @ s.eigenvectors, s.eigenvectors * s.estimates, rtol=0, atol=1e-13
        )
    if not options:
        assert ns.log_evidence(kernel, x, y, 0.1).total == pytest.approx(density, rel=1e-11)
        with pytest.raises(ValueError, match="singular"):
            ns.log_evidence(kernel, x, y)


@pytest.mark.long
def test_a_gpu_keeps_the_tiles_of_a_product(act_as, monkeypatch):
    x, kernel = SPHERE.sample(600), ns.MLP(2).ntk
    monkeypatch.setattr(pairs, "TILE", 256)
    monkeypatch.setattr(sample, "DENSE_FOR_TOP", 0)
    act_as("cpu")
    exact = linalg.eigvalsh(kernel.gram(x) / 600)[::-1]
    act_as("gpu")
    assert isinstance(gram_of(kernel, x).block(slice(5), slice(9)), jax.Array)
    assert isinstance(kernel.gram(x, x[:7]), np.ndarray)
    s = ns.sample_spectrum(kernel, x, top=4)
    assert s.method == "lobpcg"
    np.testing.assert_allclose(s.eigenvalues, exact[:4], rtol=1e-9)


def test_a_matrix_too_large_for_the_card_goes_to_the_host(act_as, monkeypatch):
    act_as("gpu", 1000)
    monkeypatch.delattr(jax.numpy.linalg, "eigh")
    assert ns.sample_spectrum(NET.ntk, X).eigenvalues.sum() == pytest.approx(NET.ntk(1.0))


def test_a_tpu_trains_in_float32_and_leaves_kernels_to_the_host(act_as):
    act_as("tpu")
    assert ns.train(NET, X, X[:, 0], **SETTINGS).params.w.dtype == np.float32
    with pytest.raises(ValueError, match="TPU"):
        ns.train(NET, X, X[:, 0], dtype="float64", **SETTINGS)
    places = []
    kernel = ns.Kernel.from_function(lambda t: places.append(jax.config.jax_default_device) or t)
    assert kernel(0.1) == 0.1 and places == jax.local_devices(backend="cpu")[:1]
