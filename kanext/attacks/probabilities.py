"""Logits of a model that returns probabilities, which are too flat to follow near 0 and 1."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_SOFTMAX_FUNCTIONS = (F.softmax, torch.softmax, Tensor.softmax)


def are_probabilities(output: Tensor) -> bool:
    tolerance = max(1e-4, 2 * torch.finfo(output.dtype).eps)
    return bool((output >= 0).all() & ((output.sum(1) - 1).abs() <= tolerance).all())


class SoftmaxRecorder(TorchFunctionMode):
    """Keeps the input of the last softmax, because a saturated output has lost it."""

    def __init__(self) -> None:
        super().__init__()
        self._input: Tensor | None = None
        self._output: Tensor | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and func in _SOFTMAX_FUNCTIONS:
            self._input, self._output = args[0], result
        return result

    def compute_logarithms(self, output: Tensor, dtype: torch.dtype) -> Tensor:
        """Return log(`output`) in `dtype`, through the softmax that made it, if any."""
        tiny = torch.finfo(output.dtype).tiny
        logarithms = output.to(dtype).clamp(min=tiny).log()
        if self._input is None or output is not self._output:
            return logarithms
        exact = self._input.to(dtype).log_softmax(-1).view_as(output)
        # Keep the rounding of the model's output, which decides ties.
        return exact + torch.where(output > tiny, logarithms - exact, 0).detach()
