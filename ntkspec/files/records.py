"""What a file holds of each class.

The names here are the format, and the classes' own fields are not. A class may grow freely; to
save a new field, add it to its record, and give older files a value for it in `migrations.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ntkspec.domains import Hypercube, Sphere, Torus
from ntkspec.domains.box import Box
from ntkspec.measure.decay_result import Decay
from ntkspec.measure.monitor import SavedMonitor
from ntkspec.measure.sweep_result import Sweep
from ntkspec.networks.fourier_features import FourierFeatures
from ntkspec.networks.mlp import MLP
from ntkspec.networks.network import Variables
from ntkspec.networks.two_layer import TwoLayerReLU
from ntkspec.spectral.estimate import Estimate
from ntkspec.spectral.result import Spectrum
from ntkspec.theory.forecast_result import Forecast
from ntkspec.theory.forecast_rule import Rule
from ntkspec.theory.krylov import Krylov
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
    "Variables": Record(Variables, "leaves trained_at sample points seed width"),
    "Trajectory": Record(Trajectory, "name start end floats_only"),
    "Run": Record(
        Run,
        "network width losses projections status engine centered trajectory test_steps test_losses",
    ),
    "Decay": Record(
        Decay,
        "name domain degrees steps measured predicted eigenvalues learning_rate amplitude n "
        "kernel_drift sampled linearized momentum nesterov",
    ),
    "Sweep": Record(Sweep, "name degrees seeds steps status"),
    "Monitor": Record(SavedMonitor, "domain x y weights steps power remainder"),
    "Rule": Record(Rule, "learning_rate momentum nesterov steps rtol scale test_scale is_adam"),
    "Krylov": Record(
        Krylov,
        "diagonal links norm largest rounding entry_error pushed test_offsets test_targets",
    ),
    "Forecast": Record(
        Forecast,
        "name steps losses test_losses errors best_step rule krylov is_kernel nonlinearity",
        {"nonlinearity": "saved_nonlinearity"},
    ),
}
