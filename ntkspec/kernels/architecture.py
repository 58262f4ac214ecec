"""`Architecture`: how an MLP's layers carry its NNGP and NTK forward, whatever the activation.

For a layer's inputs u and v, with the covariance Σ and the tangent kernel Θ, the next layer has

    Σ′ = w_var · E φ(u)φ(v) + b_var
    Θ′ = w_var · (E φ(u)φ(v) + E φ′(u)φ′(v) · Θ) + b_gain

and a skip connection adds Σ and Θ to those. The two moments come from a closed form in
`recursion.py`, from Hermite series in `mehler.py`, and from quadrature in `numerical.py`.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from ntkspec.kernels.formula import Numbers


class DenseLayer(NamedTuple):
    """A dense layer that follows an activation. It takes any numbers that add and multiply.

    Attributes:
        w_var: The weights' variance.
        b_var: The biases' variance at the start.
        b_gain: What a trained bias adds to the NTK.
        has_skip: Whether the activation's input is added to this layer's output.
        is_trained: Whether the weights are.
    """

    w_var: Numbers
    b_var: Numbers
    b_gain: Numbers
    has_skip: bool = False
    is_trained: bool = True

    def covariance(self, before: Numbers, moment: Numbers) -> Numbers:
        """Σ′, from Σ and E φ(u)φ(v). For u = v it is the next variance."""
        return self._skipped(before, moment * self.w_var) + self.b_var

    def ntk(self, before: Numbers, moment: Numbers, passed_on: Numbers) -> Numbers:
        """Θ′, from Θ, E φ(u)φ(v) and E φ′(u)φ′(v) · Θ."""
        total = moment + passed_on if self.is_trained else passed_on
        return self._skipped(before, total * self.w_var) + self.b_gain

    def unbiased(self) -> "DenseLayer":
        """The same without biases, which carries differences and derivatives of Σ and Θ."""
        return self._replace(b_var=0, b_gain=0)

    def _skipped(self, before: Numbers, after: Numbers) -> Numbers:
        return before + after if self.has_skip else after


SIGNS = DenseLayer(w_var=1, b_var=0, b_gain=0, is_trained=False)


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """One kernel of a fully connected network, but for its activation.

    Attributes:
        depth: The number of hidden layers.
        w_var: The weights' variance.
        b_var: The biases' variance at the start.
        b_gain: What a trained bias adds to the NTK.
        residual: Whether the layers between the first and the read-out are skipped over.
        get: "ntk" or "nngp".
        fixed_readout: Whether the read-out is an untrained vector of signs.
    """

    depth: int = field(metadata={"static": True})
    w_var: Numbers
    b_var: Numbers
    b_gain: Numbers
    residual: bool = field(metadata={"static": True})
    get: str = field(metadata={"static": True})
    fixed_readout: bool = field(default=False, metadata={"static": True})

    def first_covariance(self, product: Numbers = 1) -> Numbers:
        """Σ of the first layer, for inputs with the inner product x·x′."""
        return product * self.w_var + self.b_var

    def first_ntk(self, product: Numbers) -> Numbers:
        """Θ of the first layer, for inputs with the inner product x·x′."""
        return product * self.w_var + self.b_gain

    @property
    def hidden(self) -> DenseLayer:
        """Any layer between the first and the read-out."""
        return DenseLayer(self.w_var, self.b_var, self.b_gain, has_skip=self.residual)

    @property
    def later_layers(self) -> list[DenseLayer]:
        """The `depth` layers that each follow an activation. The last is the read-out."""
        readout = SIGNS if self.fixed_readout else self.hidden._replace(has_skip=False)
        return [*[self.hidden] * (self.depth - 1), readout]

    def chosen(self, nngp: Numbers, ntk: Numbers) -> Numbers:
        """The one of these two that `get` names."""
        return ntk if self.get == "ntk" else nngp
