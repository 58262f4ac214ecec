"""Each fault is planted by a known amount, so the finding's place and factor have a right value."""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from cases import long
from matplotlib.figure import Figure

import ntkspec as ns
from ntkspec.diagnosis import roughness

RNG = np.random.default_rng(0)
X = RNG.normal(size=(96, 6))
Y = np.sin(X[:, 0]) + X[:, 1] / 2
WIDTHS = 6, 24, 24, 24, 1


def parameters(widths=WIDTHS, gain=1.4):
    rng = np.random.default_rng(1)
    return {
        f"layer{i}": {"w": gain * rng.normal(size=(a, b)) / a**0.5, "b": np.zeros(b)}
        for i, (a, b) in enumerate(itertools.pairwise(widths))
    }


def mlp(params, x, activation=jax.nn.relu, after_first=lambda h: h):
    *hidden, last = params.values()
    for i, layer in enumerate(hidden):
        x = activation((after_first if i == 0 else lambda h: h)(x @ layer["w"] + layer["b"]))
    return (x @ last["w"] + last["b"])[:, 0]


def changed(**changes):
    params = parameters()
    for name, change in changes.items():
        layer, leaf = name.split("_")
        params[layer][leaf] = change(params[layer][leaf])
    return params, mlp


def found(*args, **kwargs):
    return [(f.kind, f.where) for f in ns.diagnose(*args, **kwargs).findings]


def is_near(factor, wanted):
    return wanted / 1.6 < factor < wanted * 1.6


def test_a_healthy_network_gets_a_line_on_what_was_checked():
    d = ns.diagnose(changed(), X, Y)
    assert d.findings == [] and "no finding" in str(d) and "dead units" in d.checked


def test_the_traces_and_the_power_are_those_of_the_whole_jacobian():
    params, x, y = parameters((6, 3, 1)), X[:8], Y[:8]
    d = ns.diagnose((params, mlp), x, y, dtype="float64")
    with jax.enable_x64(), jax.numpy_rank_promotion("allow"):
        leaves, residual = jax.tree.leaves(jax.jacrev(mlp)(params, x)), mlp(params, x) - y
        jacobian = np.hstack([np.reshape(leaf, (8, -1)) for leaf in leaves])
    kernel, residual = jacobian @ jacobian.T / 8, np.asarray(residual)
    for power in range(4):
        moment = residual @ np.linalg.matrix_power(kernel, power) @ residual / (residual @ residual)
        assert d.power @ d.eigenvalues**power == pytest.approx(moment, rel=1e-9)
    # The gradient of a linear model's weights is its input, of which a few probes see a sample.
    wide = RNG.normal(size=(200, 400))
    linear = {"w": np.ones((400, 1)) / 20}, lambda p, x: x @ p["w"]
    assert ns.diagnose(linear, wide, wide[:, 0]).traces == pytest.approx([400], rel=0.15)


@pytest.mark.parametrize("factor", [1e-3, 50, 1e4, 1e30])
def test_a_layer_of_the_wrong_size_is_named_once_with_the_factor_that_undoes_it(factor):
    (finding,) = ns.diagnose(changed(layer1_w=lambda w: factor * w), X, Y).findings
    assert (finding.kind, finding.where) == ("layer_scale", "layer1/w")
    assert is_near(finding.factor, 1 / factor) and f"{finding.factor:g}" in finding.advice


@pytest.mark.parametrize(("scale", "offset"), [(1e3, 0), (1e-4, 0), (1, 500)])
def test_inputs_and_targets_in_other_units_are_taken_back(scale, offset):
    for kind, where, data in [("input_scale", "x", X), ("target_scale", "y", Y)]:
        given = {"x": X, "y": Y, where: scale * data + offset}
        (finding,) = ns.diagnose(changed(), **given).findings
        assert (finding.kind, finding.where) == (kind, where)
        mended = (given[where] - finding.shift) * finding.factor
        assert is_near(mended.std(), 1) and abs(mended.mean()) < 0.5


@pytest.mark.parametrize("scale", [1e3, 1e-4])
def test_a_column_is_named_as_its_user_knows_it(scale):
    x = X * np.where(np.arange(6) == 4, scale, 1)
    assert found(changed(), x, Y) == [("input_scale", "x[:, 4]")]
    frame = pd.DataFrame(x, columns=list("abcdef"))
    (finding,) = ns.diagnose(changed(), frame, Y).findings
    assert finding.where == "x['e']" and is_near(finding.factor, 1 / scale)
    parts = parameters(), lambda p, x: mlp(p, jnp.hstack([x["near"], x["far"]]))
    assert found(parts, {"near": X[:, :3], "far": 1e3 * X[:, 3:]}, Y) == [
        ("input_scale", "x['far']")
    ]


def test_a_large_column_is_found_behind_a_normalisation():
    """Only its sign is left, and so shuffling it moves the outputs little."""
    x = np.abs(RNG.normal(size=(96, 40)))
    x[:, 7] *= 100
    normalising = functools.partial(mlp, after_first=jax.nn.standardize)
    assert found((parameters((40, 24, 24, 1)), normalising), x, Y) == [("input_scale", "x[:, 7]")]


def test_many_odd_columns_make_one_finding():
    x = np.hstack([X * [1e2, 1e3, 1e4, 1e5, 1, 1], X])
    (finding,) = ns.diagnose((parameters((12, 24, 1)), mlp), x, Y).findings
    assert finding.where.startswith("x[:, 3], x[:, 2]") and "Standardise" in finding.advice


@pytest.mark.parametrize(
    ("model", "x", "y"),
    [
        ((parameters(), lambda p, x: mlp(p, x / 255)), 255 * X, Y),
        ((parameters(), lambda p, x: mlp(p, (x - 500) / 2)), 2 * X + 500, Y),
        (
            (parameters(), lambda p, x: mlp(p, x / np.array([1e3, 1, 1, 1, 1, 1e-3]))),
            X * [1e3, 1, 1, 1, 1, 1e-3],
            Y,
        ),
        ((parameters(), lambda p, x: 300 + 1e3 * mlp(p, x)), X, 300 + 1e3 * Y),
        ((parameters(gain=28), lambda p, x: mlp(jax.tree.map(lambda a: a / 20, p), x)), X, Y),
        (changed(layer3_w=np.zeros_like), X, Y),
        (changed(layer3_w=lambda w: w / 100), X, Y),
        long((np.zeros(6), lambda w, x: x @ w), X, Y),
    ],
)
def test_what_the_model_makes_up_for_or_means_is_no_fault(model, x, y):
    assert found(model, x, y) == []


def test_pretrained_weights_may_differ_widely_unless_one_stands_apart():
    params = parameters((6, *[24] * 5, 1))
    normalised = functools.partial(mlp, activation=lambda h: jax.nn.relu(jax.nn.standardize(h)))
    for i, factor in enumerate((4, 12, 30, 40), start=1):
        params[f"layer{i}"]["w"] *= factor
    assert "layer_scale" in dict(found((params, normalised), X, Y))
    for i in range(1, 5):
        params[f"layer{i}"]["w"] *= RNG.lognormal(sigma=0.5, size=(24, 1))
    assert found((params, normalised), X, Y) == []
    params["layer2"]["w"] *= 1e3
    assert found((params, normalised), X, Y) == [("layer_scale", "layer2/w")]


def test_a_built_in_network_is_healthy_with_its_weights_of_variance_one():
    assert found(ns.MLP(2), X, Y, width=64) == []


def test_a_dead_layer_is_one_finding_though_it_silences_all():
    (finding,) = ns.diagnose(changed(layer1_b=lambda b: b - 50), X, Y).findings
    assert (finding.kind, finding.where, finding.factor) == ("dead_units", "layer1/b", 0)
    assert "24 of 24" in finding.evidence
    assert found(changed(layer1_w=lambda w: -abs(w)), X, Y) == [
        ("dead_units", "layer1/w, layer1/b")
    ]
    assert found(changed(layer1_w=np.zeros_like), X, Y) == [("layer_scale", "layer1/w")]


def test_outputs_that_no_layer_can_move_are_a_finding():
    shut = parameters(), lambda p, x: jnp.clip(mlp(p, x), 1e3, 2e3)
    assert found(shut, X, Y + 1500)[0] == ("no_gradient", "the outputs")


def test_two_causes_are_two_findings_with_the_graver_first():
    model = changed(layer2_b=lambda b: b - 1e4, layer1_w=lambda w: 100 * w)
    assert found(model, X, 1e4 * Y) == [
        ("dead_units", "layer2/b"),
        ("layer_scale", "layer1/w"),
        ("target_scale", "y"),
    ]


@pytest.mark.parametrize("cut", [jax.lax.stop_gradient, long(jnp.sign)])
def test_a_cut_gradient_is_told_from_an_unused_or_frozen_parameter(cut):
    params = {"used": parameters(), "spare": np.ones((3, 3))}
    model = params, lambda p, x: mlp(p["used"], x, after_first=cut)
    d = ns.diagnose(model, X, Y)
    assert [(f.kind, f.where) for f in d.findings] == [
        ("no_gradient", "used/layer0/w, used/layer0/b")
    ]
    assert "do not depend on spare" in d.checked
    assert found(model, X, Y, trainable=lambda path, _: "layer0" not in path) == []


@pytest.mark.parametrize(("gain", "kind"), [(0.4, "vanishing_signal"), (3.0, "layer_scale")])
def test_a_signal_that_fades_or_grows_over_many_layers_is_brought_near_to_hes_gain(gain, kind):
    (finding,) = ns.diagnose((parameters((6, *[24] * 8, 1), gain), mlp), X, Y).findings
    assert finding.kind == kind and finding.where.count("/w") == 9
    assert 1.1 < gain * finding.factor < 1.8


def test_usual_biases_are_not_blamed_for_the_units_that_tiny_weights_leave_dead():
    params = parameters(gain=0.02)
    for name in ("layer1", "layer2"):
        params[name]["b"] = np.where(np.arange(24) < 20, -0.1, 0.1)
    assert [kind for kind, _ in found((params, mlp), X, Y)] == ["vanishing_signal"]


def test_what_is_not_finite_is_found_where_it_arises():
    x = X.copy()
    x[7, 2] = np.nan
    (finding,) = ns.diagnose(changed(), x, Y).findings
    assert (finding.kind, finding.where) == (
        "not_finite",
        "x[:, 2]",
    ) and "row 7" in finding.evidence
    assert found(changed(layer2_w=lambda w: w + np.inf), X, Y) == [("not_finite", "layer2/w")]
    logarithm = parameters(), functools.partial(mlp, after_first=jnp.log)
    assert found(logarithm, X, Y) == [("not_finite", "the outputs")]
    assert found(changed(), X, Y, loss=lambda f, y: -y * jnp.log(f)) == [("not_finite", "loss")]


def test_one_point_whose_gradient_is_not_finite_is_found_beyond_the_sample():
    def normalised(h):
        return h / (1e-3 + jnp.sqrt(jnp.sum(h**2, axis=1, keepdims=True) / 24))

    model = parameters(), functools.partial(mlp, after_first=normalised)
    assert found(model, X, Y, batch_size=8) == []
    for row in (0, 50, 95):
        x = np.where(np.arange(96)[:, None] == row, 0, X)
        assert found(model, x, Y, batch_size=8) == [("not_finite", "layer0/b, layer0/w")]


def test_a_loader_gives_what_its_arrays_do():
    batches = ((1e3 * X[i : i + 32], Y[i : i + 32]) for i in range(0, 96, 32))
    of_arrays = ns.diagnose(changed(), 1e3 * X, Y, batch_size=32).findings
    assert ns.diagnose(changed(), batches).findings == of_arrays != []
    with pytest.raises(ValueError, match="not to a loader"):
        ns.diagnose(changed(), [(X, Y)], weights=np.ones(96))
    with pytest.raises(TypeError, match="y is missing"):
        ns.diagnose(changed(), X)


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(32)(x))
        return nn.Dense(3)(nn.Dropout(0.2, deterministic=not train)(nn.relu(x)))


@pytest.mark.long
def test_training_mode_is_measured_so_that_batch_norm_makes_up_for_the_inputs(broadcasting):
    given = {"y": np.arange(96) % 3, "loss": "cross_entropy", "batch_size": 32}
    assert found(Normalised(), 1e3 * X, **given) == []
    variables = Normalised().init(jax.random.key(0), X)
    variables["params"]["Dense_0"]["kernel"] *= 1e3
    model = variables, functools.partial(Normalised().apply, train=True)
    assert found(model, X, **given) == [("layer_scale", "params/Dense_0/kernel")]


@pytest.mark.parametrize(("weight", "steepness", "blamed"), [(1, 1e2, "steep"), (1e-4, 1, "plain")])
def test_an_imbalance_is_the_ratio_of_the_weighted_kernels(weight, steepness, blamed):
    terms = {
        "steep": ns.Term(lambda p, x: steepness * mlp(p, x), X, 0.0),
        "plain": ns.Term(mlp, X, Y, weight=weight),
        "unused": ns.Term(mlp, X, Y, weight=0),
    }
    (finding,) = ns.diagnose(parameters(), terms).findings
    assert (finding.kind, finding.where) == ("term_imbalance", blamed)
    assert finding.factor == (1e-4 if blamed == "steep" else 1e4)


def test_a_boundary_of_zeros_is_seen_to_be_ignored_beside_a_large_forcing():
    params, steep = parameters(), lambda p, x: 100 * mlp(p, x)
    with jax.numpy_rank_promotion("allow"):
        forcing, values = np.asarray(steep(params, X)), np.asarray(mlp(params, X))
    for left, wanted in [(0.01, []), (1, [("term_imbalance", "inside")])]:
        edge = ns.Term(
            lambda p, x, left=left: mlp(p, x["at"]) - (1 - left) * x["u"], {"at": X, "u": values}
        )
        assert found(params, {"inside": ns.Term(steep, X, forcing), "edge": edge}) == wanted


def test_leave_one_out_errors_are_those_of_leaving_each_out():
    features, y = RNG.normal(size=(12, 30)), RNG.normal(size=(12, 2))
    kernel, y = features @ features.T, y - y.mean(axis=0)
    for ridge, error in zip(roughness.RIDGES, roughness.leave_one_out(kernel, y), strict=True):
        matrix = kernel + ridge * np.linalg.eigvalsh(kernel)[-1] * np.eye(12)
        misses = [
            y[~kept] - kernel[~kept][:, kept] @ np.linalg.solve(matrix[kept][:, kept], y[kept])
            for kept in ~np.eye(12, dtype=bool)
        ]
        assert error == pytest.approx(np.mean(np.square(misses)), rel=1e-9)


PLACES = RNG.uniform(-1, 1, size=(600, 2))
PICTURE = np.sin(9 * PLACES[:, 0]) * np.cos(7 * PLACES[:, 1]) + 0.1 * RNG.normal(size=600)
WAVES = RNG.normal(size=(2, 48))


def fourier(spread):
    def apply(params, x):
        phases = x @ (spread * WAVES)
        return mlp(params, jnp.hstack([jnp.sin(phases), jnp.cos(phases)]))

    return parameters((96, 32, 1), gain=1), apply


@pytest.mark.parametrize(("spread", "kind"), [(0.5, "too_smooth"), (100, "too_sharp")])
def test_features_are_brought_to_the_frequencies_of_the_data(spread, kind):
    (finding,) = ns.diagnose(fourier(spread), PLACES, PICTURE).findings
    # The picture's one frequency is 11.4, and the features' root mean square is √2 σ.
    assert (finding.kind, finding.where) == (kind, "x") and 3 < spread * finding.factor < 11
    assert found(fourier(spread * finding.factor), PLACES, PICTURE) == []


@pytest.mark.parametrize("activation", [jax.nn.relu, long(jnp.tanh)])
def test_a_plain_network_is_too_smooth_only_for_a_rough_target(activation):
    plain = parameters((2, 32, 32, 1)), functools.partial(mlp, activation=activation)
    for smooth in (PLACES[:, 0], np.sin(3 * PLACES[:, 0]) * PLACES[:, 1], RNG.normal(size=600)):
        assert found(plain, PLACES, smooth) == []
    (finding,) = ns.diagnose(plain, PLACES, PICTURE).findings
    assert finding.kind == "too_smooth" and 3 < float(finding.advice.split("σ = ")[1][:-1]) < 11


@pytest.mark.long
def test_masked_points_are_left_out_and_pixel_coordinates_are_one_finding():
    is_seen = np.arange(600) % 3 > 0
    masked = ns.diagnose(fourier(100), PLACES, np.where(is_seen, PICTURE, np.nan), weights=is_seen)
    assert masked.findings == ns.diagnose(fourier(100), PLACES[is_seen], PICTURE[is_seen]).findings
    (finding,) = ns.diagnose(fourier(6), 300 * PLACES, PICTURE).findings
    assert finding.kind == "input_scale" and 3 < 6 * 300 * finding.factor < 11


def test_a_run_that_stalls_points_here_and_the_advice_cures_it():
    params, _ = changed(layer1_b=lambda b: b - 50)
    recipe = {"optimizer": optax.adam(1e-2), "steps": 100}
    with pytest.warns(ns.TrainingWarning, match="stalled.*ns.diagnose"):
        stalled = ns.train((params, mlp), X, Y + 1, **recipe)
    (finding,) = ns.diagnose((stalled.params, mlp), X, Y + 1).findings
    params["layer1"]["b"] *= finding.factor
    cured = ns.train((params, mlp), X, Y + 1, **recipe)
    assert finding.where == "layer1/b" and cured.losses[-1] < stalled.losses[-1] / 100
    assert found((cured.params, mlp), X, Y + 1) == []


def test_a_diagnosis_prints_plots_and_is_saved_with_its_names_as_text(tmp_path):
    name = r"<b>$\nonsense_{$"
    params, _ = changed(layer1_b=lambda b: b - 50)
    d = ns.diagnose(({name: params}, lambda p, x: mlp(p[name], x)), X, Y)
    assert f"1. dead_units in {name}/layer1/b" in str(d)
    assert "&lt;b&gt;" in d._repr_html_() and "<b>" not in d._repr_html_()
    ns.save(d, tmp_path / "d.npz")
    again = ns.load(tmp_path / "d.npz")
    assert again.findings == d.findings and str(again) == str(d)
    np.testing.assert_array_equal(again.traces, d.traces)
    figure = Figure()
    by_layer, _ = ns.plot.diagnosis(again, ax=figure.subplots(1, 2))
    figure.savefig(tmp_path / "d.png")
    assert [bar.get_width() for bar in by_layer.patches] == pytest.approx(d.traces[d.traces > 0])
    assert len(by_layer.collections[0].get_offsets()) == 3  # All but the last have no gradient.
    with pytest.raises(ValueError, match="no kernel to plot.*NaN"):
        ns.plot.diagnosis(ns.diagnose(changed(), X, Y * np.nan))
