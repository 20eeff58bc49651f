"""What `fit` minimises."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kanext.layers import edges, parallel, whole
from kanext.layers.arguments import as_tensor
from kanext.modes import in_mode


class Objective:
    """A model's loss on some samples, and its penalties."""

    def __init__(self, model: nn.Module, sparsity: float, weight_decay: float) -> None:
        self.model, self.sparsity, self.weight_decay = model, sparsity, weight_decay
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self.is_data_parallel = parallel.is_data_parallel(model)
        if not self.parameters:
            raise ValueError("the model has no parameter that requires a gradient")
        if sparsity and not whole.curve_layers(model):
            raise ValueError("sparsity needs a model with KANLinear layers or KAN convolutions")

    @torch.no_grad()
    def checked(self, x: Any, y: Any, which: str) -> tuple[Tensor, Tensor]:
        """x and y on the model's device; y as classes, or shaped like the output."""
        like = self.parameters[0]
        x, y = as_tensor(x).to(like.device), as_tensor(y).to(like.device)
        if x.is_floating_point() or not any(
            isinstance(m, nn.Embedding) for m in self.model.modules()
        ):
            x = x.to(like)
        if x.ndim < 2 or not len(x) or y.shape[:1] != x.shape[:1]:
            raise ValueError(
                f"{which}x must be (samples, features) and y must have as many samples, but they "
                f"are {tuple(x.shape)} and {tuple(y.shape)}"
            )
        for name, values in (("x", x), ("y", y)):
            if not values.isfinite().all():
                row = (~values.isfinite()).nonzero()[0, 0]
                raise ValueError(f"{which}{name} holds NaN or infinity, first in row {row}")
        with in_mode(self.model, training=False):
            shape = self.model(x[:2]).shape[1:]
        if y[0].numel() == shape.numel() and (y.shape[1:] == shape or shape.numel() == 1):
            return x, y.to(like).reshape(len(x), *shape)
        if y.is_floating_point() or y[0].numel() != 1 or len(shape) != 1:
            raise ValueError(
                f"the model gives {tuple(shape)} for each sample, so {which}y must have that shape "
                f"too, or be integer classes; it is {y.dtype} of shape {tuple(y.shape)}"
            )
        y = y.flatten().long()
        if y.min() < 0 or y.max() >= shape[0]:
            raise ValueError(
                f"{which}y runs from {y.min()} to {y.max()}, but the model's "
                f"classes are 0 to {shape[0] - 1}"
            )
        return x, y

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        return (F.mse_loss if y.is_floating_point() else F.cross_entropy)(self.model(x), y)

    def with_penalties(self, x: Tensor, y: Tensor) -> Tensor:
        if self.sparsity:
            with whole.recording(self.model) as inputs:
                total = self.loss(x, y)
            for layer, samples in whole.joined(inputs).items():
                total = total + self.sparsity * _crowding(edges.moments(layer, samples)[1]).to(
                    total
                )
        else:
            total = self.loss(x, y)
        if self.weight_decay:
            flat = torch.cat([parameter.flatten() for parameter in self.parameters])
            total = total + self.weight_decay * flat.square().sum()
        if self.is_data_parallel:  # every replica's line search must see the same value
            total = total - total.detach() + parallel.average_over_ranks(total)
        return total

    @torch.no_grad()
    def mean_loss(self, data: tuple[Tensor, Tensor], batch_size: int) -> float:
        batches = zip(*(tensor.split(max(batch_size, 512)) for tensor in data), strict=True)
        with in_mode(self.model, training=False):
            total = torch.stack([self.loss(x, y).double() * len(x) for x, y in batches]).sum()
        mean = total / len(data[0])
        return float(parallel.average_over_ranks(mean) if self.is_data_parallel else mean)


def _crowding(spreads: Tensor) -> Tensor:
    """The sum of the edges' spreads, plus the entropy of their shares: low if few edges matter."""
    shares = spreads / (spreads.sum() + 1e-30)
    return spreads.sum() - (shares * (shares + 1e-4).log()).sum()
