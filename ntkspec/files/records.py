"""What a file holds of each class.

The names here are the format, and the classes' own fields are not. A class may grow freely; to
save a new field, add it to its record, and give older files a value for it in `migrations.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ntkspec.boundary.layout import Layout
from ntkspec.diagnosis.result import Diagnosis, Finding
from ntkspec.domains import Hypercube, Sphere, Torus
from ntkspec.domains.box import Box
from ntkspec.forecasting.features import Features
from ntkspec.forecasting.format_3 import Density
from ntkspec.forecasting.krylov import HeldOut, Krylov, Shrinkage
from ntkspec.forecasting.result import Forecast
from ntkspec.forecasting.solver import Solution
from ntkspec.kernels.formula import Powers
from ntkspec.linalg.lanczos import Tridiagonal
from ntkspec.linalg.sketch import Sketch, Whole
from ntkspec.measure.decay_result import Decay
from ntkspec.measure.kernel_monitor import KernelHistory, Look, Watched
from ntkspec.measure.monitor import SavedMonitor
from ntkspec.measure.sweeps import Sweep
from ntkspec.networks.fourier_features import FourierFeatures
from ntkspec.networks.mlp import MLP
from ntkspec.networks.two_layer import TwoLayerReLU
from ntkspec.spectral.result import Estimate, Spectrum
from ntkspec.spectral.sample_result import CircleWaves, Columns, Origin, SampleSpectrum
from ntkspec.tangents.network import Variables
from ntkspec.theory.dynamics import GradientDescent
from ntkspec.theory.momentum import Momentum
from ntkspec.theory.schedules import Scheduled
from ntkspec.training.newton.state import GaussNewtonState
from ntkspec.training.run import Run, Trajectory


@dataclass(frozen=True)
class Record:
    """A class, and the names that its fields have in a file.

    Attributes:
        cls: The class.
        names: The names, separated by spaces.
        attributes: The attribute and argument behind each name, where it is called otherwise.
    """

    cls: type
    names: str
    attributes: Mapping[str, str] = field(default_factory=dict)

    @property
    def fields(self) -> dict[str, str]:
        """The attribute behind every name."""
        return {name: self.attributes.get(name, name) for name in self.names.split()}


_DYNAMICS = "learning_rate scale momentum nesterov is_averaged"
RECORDS = {
    "Sphere": Record(Sphere, "d"),
    "Hypercube": Record(Hypercube, "d"),
    "Torus": Record(Torus, "d"),
    "Box": Record(Box, "d"),
    "MLP": Record(MLP, "depth activation w_std b_std bias_init residual negative_slope outputs"),
    "TwoLayerReLU": Record(TwoLayerReLU, "bias w_std"),
    "FourierFeatures": Record(FourierFeatures, "network frequencies amplitudes"),
    "Estimate": Record(Estimate, "log_size sign log_error"),
    "Spectrum": Record(
        Spectrum,
        "name domain method degrees null trace estimate log_beyond",
        {"estimate": "log_estimate"},
    ),
    "Columns": Record(Columns, "columns"),
    "Waves": Record(CircleWaves, "frequencies places"),
    "Powers": Record(Powers, "constant linear square higher_odd higher_even"),
    "Origin": Record(Origin, "layouts max_rank directions powers weights_sum"),
    "SampleSpectrum": Record(
        SampleSpectrum, "name method estimates residuals weights vectors origin"
    ),
    "Variables": Record(Variables, "leaves trained_at seed width written_at"),
    "Trajectory": Record(Trajectory, "name start end samples state floats_only outputs measured"),
    "Run": Record(
        Run,
        "network width losses projections status engine centered trajectory test_steps test_losses "
        "term_losses solver_state",
    ),
    "GaussNewtonState": Record(
        GaussNewtonState,
        "step loss term_losses best latest average is_stalled damping blocks window is_balanced "
        "factors scales influence sizes highest holds_back fitted unseen lowest reviewed",
    ),
    "Decay": Record(
        Decay,
        "name domain degrees steps measured predicted eigenvalues learning_rate amplitude n "
        "kernel_drift sampled linearized momentum nesterov",
    ),
    "Sweep": Record(Sweep, "name degrees seeds steps status"),
    "Monitor": Record(SavedMonitor, "domain x y weights steps power remainder is_literal"),
    "KernelHistory": Record(KernelHistory, "name terms degrees looks watched"),
    "Watched": Record(Watched, "arguments code offsets first"),
    "Whole": Record(Whole, "matrix"),
    "Sketch": Record(Sketch, "probes images rounding"),
    "Look": Record(Look, "step top trace alignment drift rate_over_limit shares eigenvalues"),
    "Descent": Record(GradientDescent, _DYNAMICS),
    "Momentum": Record(Momentum, _DYNAMICS),
    "Scheduled": Record(Scheduled, f"{_DYNAMICS} rates"),
    "Shrinkage": Record(Shrinkage, "weight_decay tridiagonal norm scale training"),
    "Features": Record(Features, "terms held_out held_out_weights eigenvalues missed limits"),
    "Density": Record(
        Density, "eigenvalues counts held_out shares meets_lasting meets_moving lasting"
    ),
    "Layout": Record(Layout, "points shape term is_complex"),
    "Tridiagonal": Record(Tridiagonal, "diagonal off_diagonal"),
    "HeldOut": Record(HeldOut, "layouts weights targets offsets"),
    "Krylov": Record(
        Krylov,
        "tridiagonal norm largest rounding entry_error held_out held_out_products terms shrinkage",
    ),
    "Solution": Record(
        Solution, "name layouts krylov rtol is_kernel weights_sum features density is_summed"
    ),
    "Finding": Record(Finding, "kind where evidence advice factor shift"),
    "Diagnosis": Record(Diagnosis, "name findings checked layers traces eigenvalues power"),
    "Forecast": Record(
        Forecast,
        "name steps losses test_losses errors best_step term_losses dynamics solution nonlinearity "
        "batch_size",
        {"nonlinearity": "saved_nonlinearity"},
    ),
}


class Fields(dict[str, Any]):
    """A record as it was read, with its name under "class". Inner records are unbuilt too."""


def built(value: Any) -> Any:
    """A value with an instance in place of each record."""
    if isinstance(value, list):
        return list(map(built, value))
    if type(value) is dict:
        return {key: built(item) for key, item in value.items()}
    if not isinstance(value, Fields):
        return value
    record = RECORDS[value["class"]]
    return record.cls(**{field: built(value[key]) for key, field in record.fields.items()})
