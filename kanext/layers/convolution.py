from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.types import Device

from kanext import ops
from kanext.layers.arguments import check_positive
from kanext.layers.curves import ActivationClass, Curves
from kanext.layers.parts import activate, is_plain
from kanext.ops import reference
from kanext.ops.basis import OwnBasis
from kanext.ops.checks import check_images
from kanext.ops.routing import take_input
from kanext.ops.sliding import Sizes, Sliding, per_axis


class KANConv(Curves):
    """A convolution with a learned curve on every tap, in place of a weight.

    y[o, p] = bias[o] + Σₖ Σᵢ φ[o, k, i](x[i, p · stride + k · dilation - padding])

    It takes `nn.Conv`'s arguments, then `KANLinear`'s, whose curves the φ are. Padding holds x = 0,
    so a tap there adds φ(0); with padding_mode "ignore" it adds nothing. With `shared`, the same
    n = out_channels / in_channels kernels run on every channel and nothing is summed: kernel m on
    channel c gives output channel c · n + m.

    The weights are (out_channels, *kernel_size, in_channels / groups), or (n, *kernel_size, 1) if
    shared, and `spline_weight` has one more dimension for the functions.
    """

    axes: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        grid_size: int = 5,
        spline_order: int = 3,
        scale_noise: float = 0.1,
        scale_base: float = 1.0,
        scale_spline: float = 1.0,
        enable_standalone_scale_spline: bool = True,
        base_activation: ActivationClass = nn.SiLU,
        grid_eps: float = 0.02,
        grid_range: Sequence[float] = (-1, 1),
        *,
        basis: str | OwnBasis = "bspline",
        shared: bool = False,
        widen_grid: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_positive(in_channels=in_channels, out_channels=out_channels, groups=groups)
        kernel = per_axis("kernel_size", kernel_size, self.axes)
        sliding = Sliding.checked(kernel, stride, padding, dilation, padding_mode)
        if shared and groups not in (1, in_channels):
            raise ValueError(f"shared kernels see one channel each, so groups cannot be {groups}")
        sets = in_channels if shared else groups
        if in_channels % sets or out_channels % sets:
            raise ValueError(
                f"in_channels ({in_channels}) and out_channels ({out_channels}) must be multiples "
                f"of {'in_channels for shared kernels' if shared else f'groups ({groups})'}"
            )
        edges = out_channels // sets if shared else out_channels, *kernel, in_channels // sets
        super().__init__(
            1 if shared else in_channels,
            edges,
            out_channels if bias else 0,
            grid_size,
            spline_order,
            scale_noise,
            scale_base,
            scale_spline,
            enable_standalone_scale_spline,
            base_activation,
            grid_eps,
            grid_range,
            basis,
            widen_grid,
            device,
            dtype,
        )
        self.in_channels, self.out_channels = int(in_channels), int(out_channels)
        self.groups, self.shared, self.kernel_size = int(groups), shared, kernel
        self.stride, self.padding, self.dilation, self.padding_mode = sliding

    def forward(self, x: Tensor) -> Tensor:
        if self.widen_grid and self.training:
            self.widen(self.samples(x))
        images, geometry = self._prepare(x)
        base, fused = self.base_weight, is_plain(self.base_activation, nn.SiLU)
        weights = self.spline_weight, self.spline_scaler, base if fused else None
        bias = None if self.shared else self.bias  # shared kernels have fewer outputs than biases
        y = ops.convolution(images, self.get_sorted_grid(), *weights, self._basis(), geometry, bias)
        if not fused:
            base_term = reference.slide(take_input(images, base), self._activate, base, geometry)
            y = y + base_term.to(y.dtype)
        if self.shared or x.ndim < y.ndim:
            y = y.reshape(*x.shape[: -self.axes - 1], self.out_channels, *y.shape[2:])
        return ops.add_bias(y, self.bias, self.axes) if self.shared else y

    def _activate(self, images: Tensor) -> Tensor:
        """An activation may differ by channel, and shared kernels fold those into the batch."""
        by_channel = images.reshape(-1, self.in_channels, *images.shape[2:])
        return activate(self.base_activation, by_channel).reshape(images.shape)

    def _prepare(self, x: Tensor) -> tuple[Tensor, ops.Geometry]:
        """A batch of images for the op, and how the kernels slide over it."""
        check_images(x, self.in_channels, self.axes)
        channels = 1 if self.shared else self.in_channels
        sliding = Sliding(self.stride, self.padding, self.dilation, self.padding_mode)
        if self.shared or x.ndim == self.axes + 1:
            x = x.reshape(-1, channels, *x.shape[-self.axes :])
        return sliding.prepare(x, self.kernel_size, 1 if self.shared else self.groups)

    def samples(self, x: Tensor) -> Tensor:
        images, geometry = self._prepare(x)
        return super().samples((geometry.pad(images) if geometry.zeros else images).movedim(1, -1))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.to(memory_format=...)` would take weights of 4 or 5 dimensions for images."""

        def converted(tensor: Tensor) -> Tensor:
            return (
                fn(tensor.detach().flatten(1, -2)).view(tensor.shape)
                if tensor.ndim > 3
                else fn(tensor)
            )

        super()._apply(converted, recurse)
        return self

    def extra_repr(self) -> str:
        defaults = {
            "padding": (0,) * self.axes,
            "dilation": (1,) * self.axes,
            "groups": 1,
            "padding_mode": "zeros",
            "shared": False,
        }
        names = [
            "kernel_size",
            "stride",
            *(n for n, v in defaults.items() if getattr(self, n) != v),
        ]
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {settings}, {super().extra_repr()}"


class KANConv1d(KANConv):
    """`KANConv` on (batch, channels, length); it replaces `nn.Conv1d`."""

    axes = 1


class KANConv2d(KANConv):
    """`KANConv` on (batch, channels, height, width); it replaces `nn.Conv2d`."""

    axes = 2


class KANConv3d(KANConv):
    """`KANConv` on (batch, channels, depth, height, width); it replaces `nn.Conv3d`."""

    axes = 3


KAN_CONVOLUTIONS = {1: KANConv1d, 2: KANConv2d, 3: KANConv3d}
