"""A random layer on which a kernel is compared with the reference."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kanext.ops import reference
from kanext.ops.basis import Basis
from kanext.ops.geometry import Geometry

# Of the largest value. A wrong index is far beyond these, and rounding well within.
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}


_NO_GEOMETRY = Geometry((), (), (), (), groups=1, zeros=True)


def get_tolerance(dtypes: Sequence[torch.dtype], allows_tf32: bool) -> float:
    """TF32 has the mantissa of float16."""
    return max(_TOLERANCES[dtype] for dtype in (*dtypes, *[torch.float16] * allows_tf32))


class CaseTensors(NamedTuple):
    layer: tuple[Tensor, ...]  # x, grid, weight, scaler and base
    bias: Tensor
    grad_y: Tensor
    factors: Tensor | None


@dataclass(frozen=True)
class SelfTestCase:
    """A linear layer or, with a kernel, a convolution.

    With `is_higher_order`, every term is differentiated once and multiplied by a factor.
    """

    basis: Basis
    x_shape: tuple[int, ...]
    output_count: int
    dtype: torch.dtype
    parameter_dtype: torch.dtype
    output_dtype: torch.dtype
    size: int = 11
    kernel: tuple[int, ...] = ()
    geometry: Geometry = _NO_GEOMETRY
    is_higher_order: bool = False

    def get_tolerance(self, allows_tf32: bool = False) -> float:
        return get_tolerance([self.dtype, self.parameter_dtype, self.output_dtype], allows_tf32)

    def create_tensors(self, device: torch.device) -> CaseTensors:
        """Seeded tensors with values near 1, made without touching torch's global generator."""
        generator = torch.Generator().manual_seed(0)

        def draw_normal(dtype: torch.dtype, *shape: int) -> Tensor:
            values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
            return values.to(device, dtype)

        row_count, input_count, *image_size = self.x_shape
        point_count = self.size + (self.basis.degree + 1 if self.basis.family == "bspline" else 0)
        grid_dtype = torch.promote_types(self.dtype, torch.float32)
        jitter = draw_normal(grid_dtype, input_count, point_count).tanh() * 0.4
        jitter[:16] = 0  # uniform knots have their own code
        grid = (torch.arange(point_count, device=device) - point_count // 2 + jitter) / 4
        edges = self.output_count, *self.kernel, input_count // self.geometry.groups
        shapes = (*edges, self.size), edges, edges
        y_size = self.geometry.output_size(image_size, self.kernel)
        return CaseTensors(
            (
                draw_normal(self.dtype, *self.x_shape),
                grid,
                *(draw_normal(self.parameter_dtype, *shape) for shape in shapes),
            ),
            draw_normal(self.parameter_dtype, self.output_count),
            draw_normal(self.output_dtype, row_count, self.output_count, *y_size),
            draw_normal(self.dtype, *self.x_shape) if self.is_higher_order else None,
        )

    def compute_error(self, pass_index: int, results: Sequence[Tensor]) -> float:
        """The largest error in a pass's results, relative to the largest value; NaN is infinite.

        `results` are [y] for pass 0, [grad_x] for 1, and the gradients of weight, scaler and base
        for 2.
        """
        errors = [
            (actual.cpu() - expected).abs().max() / expected.abs().max()
            for actual, expected in zip(results, _compute_reference(self)[pass_index], strict=True)
        ]
        return float(torch.stack(errors).nan_to_num(torch.inf, torch.inf).max())


@functools.lru_cache(6)
def _compute_reference(case: SelfTestCase) -> list[Sequence[Tensor]]:
    tensors = case.create_tensors(torch.device("cpu"))
    x, grid, weight, scaler, base = (tensor.double() for tensor in tensors.layer)
    leaves = [tensor.requires_grad_() for tensor in (x, weight, scaler, base)]
    if case.kernel:
        y = reference.convolution(x, grid, weight, scaler, base, case.basis, case.geometry)
    elif tensors.factors is None:
        y = reference.layer(x, grid, weight, scaler, base, case.basis)
    else:
        terms = reference.expand(x, grid, case.basis, 1) * tensors.factors[..., None]
        y = F.linear(terms.flatten(1), reference.scaled(weight, scaler).flatten(1))
        y = y + F.linear(reference.silu(x, 1) * tensors.factors, base)
    gradients = torch.autograd.grad(y, leaves, tensors.grad_y.double())
    y = (y.detach().movedim(1, -1) + tensors.bias).movedim(-1, 1)
    return [[y], gradients[:1], gradients[1:]]
