"""Which frequencies a neural network learns, and how soon.

Each name is imported when it is first used, so that importing the package loads no JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from ntkspec import plot
    from ntkspec.domains import Hypercube, Sphere, Torus
    from ntkspec.domains.decomposition import Decomposition, decompose
    from ntkspec.feedback import SpectrumWarning, TrainingWarning
    from ntkspec.files import load, save
    from ntkspec.networks.fourier_features import FourierFeatures
    from ntkspec.networks.kernel import Kernel
    from ntkspec.networks.mlp import MLP
    from ntkspec.networks.standard import standard_mlp
    from ntkspec.networks.tangents import stax
    from ntkspec.networks.two_layer import TwoLayerReLU
    from ntkspec.spectral.asymptotic import Asymptotics, asymptotics
    from ntkspec.spectral.dispatch import spectrum
    from ntkspec.spectral.result import Spectrum
    from ntkspec.spectral.sample import sample_spectrum
    from ntkspec.spectral.sample_result import SampleSpectrum
    from ntkspec.spectral.traceable import project
    from ntkspec.theory.bounds import generalization_bound
    from ntkspec.theory.descent import (
        early_stopping_filter,
        max_learning_rate,
        predict_loss,
        predict_residual,
        steps_to_learn,
    )
    from ntkspec.theory.evidence import Evidence, log_evidence
    from ntkspec.theory.regression import LearningCurve, learning_curve
    from ntkspec.theory.tuning import tune_features
    from ntkspec.training.decay import measure_decay
    from ntkspec.training.decay_result import Decay
    from ntkspec.training.empirical import empirical_kernel, empirical_spectrum
    from ntkspec.training.run import Run, train
    from ntkspec.training.sweep_result import Sweep
    from ntkspec.training.sweeps import sweep

_HOMES = {
    "domains": "Hypercube Sphere Torus",
    "domains.decomposition": "Decomposition decompose",
    "feedback": "SpectrumWarning TrainingWarning",
    "files": "load save",
    "networks.fourier_features": "FourierFeatures",
    "networks.kernel": "Kernel",
    "networks.mlp": "MLP",
    "networks.standard": "standard_mlp",
    "networks.tangents": "stax",
    "networks.two_layer": "TwoLayerReLU",
    "spectral.asymptotic": "Asymptotics asymptotics",
    "spectral.dispatch": "spectrum",
    "spectral.result": "Spectrum",
    "spectral.sample": "sample_spectrum",
    "spectral.sample_result": "SampleSpectrum",
    "spectral.traceable": "project",
    "theory.bounds": "generalization_bound",
    "theory.descent": (
        "early_stopping_filter max_learning_rate predict_loss predict_residual steps_to_learn"
    ),
    "theory.evidence": "Evidence log_evidence",
    "theory.regression": "LearningCurve learning_curve",
    "theory.tuning": "tune_features",
    "training.decay": "measure_decay",
    "training.decay_result": "Decay",
    "training.empirical": "empirical_kernel empirical_spectrum",
    "training.run": "Run train",
    "training.sweep_result": "Sweep",
    "training.sweeps": "sweep",
}

__all__ = [
    "MLP", "Asymptotics", "Decay", "Decomposition", "Evidence", "FourierFeatures", "Hypercube",
    "Kernel", "LearningCurve", "Run", "SampleSpectrum", "Spectrum", "SpectrumWarning", "Sphere",
    "Sweep", "Torus", "TrainingWarning", "TwoLayerReLU", "asymptotics", "decompose",
    "early_stopping_filter", "empirical_kernel", "empirical_spectrum", "generalization_bound",
    "learning_curve", "load", "log_evidence", "max_learning_rate", "measure_decay", "plot",
    "predict_loss", "predict_residual", "project", "sample_spectrum", "save", "spectrum",
    "standard_mlp", "stax", "steps_to_learn", "sweep", "train", "tune_features",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name == "plot":
        return importlib.import_module("ntkspec.plot")
    for module, names in _HOMES.items():
        if name in names.split():
            globals()[name] = getattr(importlib.import_module(f"ntkspec.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'ntkspec' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
