"""How far floating point can take a result from the exact one. docs/soundness.md has the proof."""

import math
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

_EXTRA_STEPS = 8  # beside a sum's additions: scaler, product, bias, a norm's root and division
_BASIS_STEPS = 64  # in one value of a basis function or of SiLU
_SHORT_PRODUCTS = {"tf32": 2.0**-8, "bf16": 2.0**-5}  # up to three factors are cut short
_CORRECTED_PRODUCT = 2.0**-15  # float32 on tensor cores


class Rounding(NamedTuple):
    """Relative errors: of one step in the model, of its products by kind, and of a proof's sums."""

    unit: float
    products: dict[str, float]
    own: float
    limits: torch.finfo

    @classmethod
    def of(cls, x: Tensor, longest_sum: int) -> Self:
        """For a model that takes tensors like x, under torch's present settings."""
        limits = torch.finfo(x.dtype)
        unit = limits.eps / 2 if x.is_cpu else limits.eps  # tensor cores truncate their sums
        backends: Any = torch.backends
        settings = {
            "matmul": (backends.mkldnn if x.is_cpu else backends.cuda).matmul,
            "conv": (backends.mkldnn if x.is_cpu else backends.cudnn).conv,
        }
        products = {
            kind: _SHORT_PRODUCTS.get(setting.fp32_precision, 0 if x.is_cpu else _CORRECTED_PRODUCT)
            for kind, setting in settings.items()
            if x.dtype == torch.float32
        }
        return cls(unit, products, 8 * (longest_sum + 64) * 2.0**-53, limits)

    @property
    def basis(self) -> float:
        """A term of a curve is off by at most this times 1 + its size."""
        return _BASIS_STEPS * self.unit

    def noise(self, sizes: Tensor, count: int, largest_input: Tensor, product: str) -> Tensor:
        """The error of sums of `count` terms, in any order, whose sizes add up to `sizes`."""
        # Short products stay in tensor cores, which also truncate the result of each instruction.
        is_short = self.products.get(product, 0) > _CORRECTED_PRODUCT
        steps = count * (2 if is_short else 1) + _EXTRA_STEPS
        share = math.expm1(steps * self.unit + self.products.get(product, 0) + self.own)
        underflow = steps * self.limits.tiny * (1 + largest_input)
        safe = sizes < self.limits.max / steps / (1 + share)  # a mean sums before it divides
        safe &= largest_input < self.limits.max / 2  # rounding a factor may overflow
        return torch.where(safe, share * sizes + underflow, math.inf)


def outward(low: Tensor, high: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The nearest numbers of `dtype` that enclose [low, high]."""
    down, up = low.to(dtype), high.to(dtype)
    return (
        torch.where(down > low, down.nextafter(down.new_tensor(-math.inf)), down),
        torch.where(up < high, up.nextafter(up.new_tensor(math.inf)), up),
    )
