"""The state of a `torch.optim.Adam`, for the parameters of a module."""

import numpy as np
import optax
import torch
from torch import nn

from ntkspec.models.model import ForeignAdam
from ntkspec.models.pytorch import tensors
from ntkspec.models.pytorch.copies import Anatomy


def read(optimizer: object, module: object) -> ForeignAdam:
    """Groups may differ in their rates. A parameter that is in none has the rate 0."""
    if not (isinstance(optimizer, torch.optim.Adam) and isinstance(module, nn.Module)):
        raise TypeError(
            f"adam_state is a {type(optimizer).__name__}, and the network a "
            f"{type(module).__name__}: a PyTorch module goes with its torch.optim.Adam or AdamW"
        )
    groups = optimizer.param_groups
    settings = {(*map(float, group["betas"]), float(group["eps"])) for group in groups}
    if len(settings) > 1:
        raise ValueError("the optimiser's groups differ in betas or eps, and must share them")
    ((b1, b2, eps),) = settings
    rates = {id(leaf): float(group["lr"]) for group in groups for leaf in group["params"]}
    trained = [leaf for leaf in Anatomy.of(module).leaves.values() if leaf.requires_grad]
    if not any(id(leaf) in rates for leaf in trained):
        raise ValueError("the optimiser holds none of this module's parameters")
    if any(leaf.is_complex() for leaf in trained):
        raise ValueError("PyTorch's Adam cannot be read for complex parameters: leave it out")

    states = [optimizer.state.get(leaf, {}) for leaf in trained]
    counts = [float(state.get("step", 0)) for state in states]
    first, second = [], []
    for leaf, state, count in zip(trained, states, counts, strict=True):
        if not count:  # It has had no gradient, and so has not moved.
            first.append(np.zeros(leaf.shape))
            second.append(np.zeros(leaf.shape))
            continue
        squares = tensors.to_numpy(state.get("max_exp_avg_sq", state["exp_avg_sq"]))
        first.append(tensors.to_numpy(state["exp_avg"]))
        # One that joined later has its own correction for the start at zero.
        second.append(squares * ((1 - b2 ** max(counts)) / (1 - b2**count)))
    by_leaf = [
        rates[id(leaf)] if count else 0.0 for leaf, count in zip(trained, counts, strict=True)
    ]
    return ForeignAdam(
        hyperparams={"b1": b1, "b2": b2, "eps": eps, "learning_rate": max(by_leaf)},
        inner_state=optax.ScaleByAdamState(count=max(counts), mu=first, nu=second),
        shares=[rate / max(by_leaf) if max(by_leaf) else 1.0 for rate in by_leaf],
    )
