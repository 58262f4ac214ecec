"""Results on matplotlib axes. Each function takes `ax=` and returns it."""

from ntkspec.plot.diagnoses import diagnosis
from ntkspec.plot.monitoring import monitor
from ntkspec.plot.spectra import asymptotics, decomposition, evidence, learning_curve, spectrum
from ntkspec.plot.training import decay, forecast, run, sweep

__all__ = [
    "asymptotics",
    "decay",
    "decomposition",
    "diagnosis",
    "evidence",
    "forecast",
    "learning_curve",
    "monitor",
    "run",
    "spectrum",
    "sweep",
]
