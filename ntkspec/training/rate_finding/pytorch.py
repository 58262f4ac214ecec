"""Short runs under a PyTorch optimiser."""

import contextlib
import math
from collections.abc import Iterator
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ntkspec.models import libraries
from ntkspec.models.pytorch import tensors
from ntkspec.tangents.pytorch.network import TorchNetwork
from ntkspec.training.rate_finding.rehearsal import Rehearsal, Step, StepBatch


class TorchRehearsal(Rehearsal):
    """The user's function may give several optimisers, as Muon needs. Groups keep their ratios."""

    @property
    def _networks(self) -> list[TorchNetwork]:
        return cast(list[TorchNetwork], self.objective.networks)

    def restart(self, rate: float) -> None:
        network = self._networks[0]
        variables = network.variables
        anatomy = network.model.snapshot.anatomy.copy(variables.leaves, variables.trained_at)
        self._module, self._steps = anatomy.module, 0
        made = self.make_optimizer([a for a in anatomy.leaves.values() if a.requires_grad], rate)
        self._optimizers = list(made) if isinstance(made, list | tuple) else [made]
        if not all(isinstance(each, torch.optim.Optimizer) for each in self._optimizers):
            raise TypeError(
                f"optimizer(parameters, rate) gave a {type(made).__name__}, and a PyTorch module "
                "needs a torch.optim.Optimizer: pass a class, such as torch.optim.AdamW"
            )
        groups = (group for each in self._optimizers for group in each.param_groups)
        self._shares = [(group, float(group["lr"]) / rate) for group in groups]

    @contextlib.contextmanager
    def _at_this_step(self) -> Iterator[None]:
        """Two passes within one step get the same mask."""
        seed = self.objective.network.variables.seed + self._steps
        with torch.inference_mode(False), torch.enable_grad(), libraries.seeded(seed, self._module):
            torch.clear_autocast_cache()
            yield

    def _outputs(self, batch: StepBatch) -> dict[int, Tensor]:
        found = {}
        for i, points in batch.items():
            network = self._networks[i]
            outputs = network.forward(self._module, network.as_tensors(points.x))
            found[i] = tensors.as_real(outputs).reshape(len(outputs), -1)
        return found

    def step(self, batch: StepBatch, rate: float, watches: bool = False) -> Step:
        for group, share in self._shares:
            group["lr"] = share * rate
        with self._at_this_step():
            outputs, total, slopes = self._outputs(batch), 0.0, list[Tensor]()
            for i, points in batch.items():
                rows = tensors.to_numpy(outputs[i]).astype(float)
                if not np.isfinite(rows).all():
                    return Step(math.inf, math.inf)
                value, slope = self.objective.terms[i].loss.with_slope(
                    rows, points.y, points.weights
                )
                total, slopes = total + value, [*slopes, tensors.like(outputs[i], slope)]
            self._module.zero_grad()
            torch.autograd.backward(list(outputs.values()), slopes)
            for optimizer in self._optimizers:
                optimizer.step()
        change = math.nan
        if watches:
            with self._at_this_step():
                moved = [
                    (new - outputs[i]).detach().ravel() for i, new in self._outputs(batch).items()
                ]
            change = float(torch.cat(moved).double().square().mean().sqrt())
        self._steps += 1
        return Step(total, change)


REHEARSAL = TorchRehearsal
