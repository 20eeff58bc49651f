"""The classifiers of the robustness paper, by name. They take pixels in [0, 1]."""

import bisect
import inspect
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kanext.layers.arguments import check_positive
from kanext.layers.whole import WithGrids
from kanext.models import architectures
from kanext.ops.checks import check_batch

__all__ = ["NAMES", "Classifier", "Normalize", "count_parameters", "create", "training_defaults"]

NAMES = (
    "kan",
    "mlp",
    "kan_mixer",
    "mlp_mixer",
    "convnet_mlp",
    "convnet_kan",
    "kanconv_mlp",
    "kanconv_kan",
)
_MAX_WIDTH = 2**20  # that matching looks at


class Normalize(nn.Module):
    """Maps [0, 1] to [-1, 1], the range of a KAN's grid. As a layer, it keeps eps in pixels."""

    def __init__(self, input_shape: Sequence[int]) -> None:
        super().__init__()
        self.input_shape = tuple(input_shape)

    def forward(self, x: Tensor) -> Tensor:
        check_batch(x, self.input_shape)
        return (x * 2).sub_(1)


class Classifier(nn.Sequential, WithGrids):
    """`.normalize`, `.body` and `.head`, in that order."""

    def features(self, x: Tensor) -> Tensor:
        """The last hidden features, (batch, width): what the head turns into logits."""
        features: Tensor = self.body(self.normalize(x))  # type: ignore[operator]
        return features


def create(
    name: str,
    *,
    input_shape: Sequence[int],
    num_classes: int,
    match: str | int | None = None,
    **options: Any,
) -> Classifier:
    """Build an untrained model that maps (batch, *input_shape) pixels to (batch, num_classes).

    The options are `widths`; `basis` for models with KAN layers; `batch_norm` after KAN
    convolutions; and `patch_size` and `depth` for mixers. `match`, another model's name or a
    number, scales the widths to come closest to that many parameters.
    """
    build = _builder(name)
    if not isinstance(input_shape, Sequence) or min(input_shape, default=0) < 1:
        raise ValueError(f"input_shape must be positive sizes like (3, 32, 32), got {input_shape}")
    if num_classes < 2:
        raise ValueError(f"num_classes must be at least 2, got {num_classes}")
    defaults = {
        key: p.default
        for key, p in inspect.signature(build).parameters.items()
        if p.default is not p.empty
    }
    if unknown := options.keys() - defaults.keys():
        raise ValueError(
            f"{name!r} takes no {min(unknown)!r}, only {', '.join(defaults)} and match"
        )
    options = defaults | options
    if not isinstance(options["widths"], Sequence):
        raise ValueError(
            f"widths must be a list such as {list(defaults['widths'])}, not {options['widths']!r}"
        )
    check_positive(**{f"widths[{n}]": width for n, width in enumerate(options["widths"])})

    def with_widths(widths: Sequence[int]) -> Classifier:
        body, head = build(tuple(input_shape), num_classes, **options | {"widths": widths})
        return Classifier(OrderedDict(normalize=Normalize(input_shape), body=body, head=head))

    if match is None:
        return with_widths(options["widths"])
    with torch.device("meta"):  # counts parameters without making them
        if isinstance(match, str):
            match = count_parameters(
                create(match, input_shape=input_shape, num_classes=num_classes)
            )
        widths = _matching_widths(with_widths, options["widths"], match)
    return with_widths(widths)


def count_parameters(model: nn.Module) -> int:
    """Trained or frozen."""
    return sum(parameter.numel() for parameter in model.parameters())


def training_defaults(name: str) -> dict[str, Any]:
    """The paper's batch size and AdamW weight decay for a model. A decay of 0 is plain Adam."""
    _builder(name)
    if "conv" in name:
        return {"batch_size": 512, "weight_decay": 0.0}
    return {"batch_size": 64, "weight_decay": 1e-4}


def _builder(name: str) -> Callable[..., architectures.Parts]:
    if name not in NAMES:
        raise ValueError(f"unknown model {name!r}; choose from {', '.join(NAMES)}")
    build: Callable[..., architectures.Parts] = getattr(architectures, name)
    return build


def _matching_widths(
    build: Callable[[Sequence[int]], nn.Module], widths: Sequence[int], parameters: int
) -> list[int]:
    """`widths` in the same proportions, scaled to come closest to a number of parameters."""
    check_positive(match=parameters)
    if not widths:
        raise ValueError("match needs at least one hidden width to scale")

    def scaled(widest: int) -> list[int]:
        return [max(1, round(width * widest / max(widths))) for width in widths]

    def count(widest: int) -> int:
        return count_parameters(build(scaled(widest)))

    limit = 1
    while count(limit) < parameters:
        if (limit := 2 * limit) > _MAX_WIDTH:
            raise ValueError(f"{parameters} parameters would need widths above {_MAX_WIDTH}")
    above = bisect.bisect_left(range(limit), parameters, lo=1, key=count)
    return scaled(min(max(1, above - 1), above, key=lambda widest: abs(count(widest) - parameters)))
