"""Replacements for the layers of fast-kan and faster-kan, with their arguments and state_dicts."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kanext import ops
from kanext.layers.arguments import check_positive, check_range, layer_shapes
from kanext.layers.materialization import MaterializedModule
from kanext.layers.parallel import copy_full_tensor
from kanext.layers.parts import activate, is_plain
from kanext.ops.checks import check_alike, check_width
from kanext.ops.routing import take_input

Activation = Callable[[Tensor], Tensor]


class Bumps(MaterializedModule):
    """Radial functions of one width, on evenly spaced centres that all inputs share."""

    def __init__(
        self,
        family: str,
        width: float,
        ends: tuple[float, float],
        count: int,
        trained: bool = False,
        inv_denominator: float | None = None,
    ) -> None:
        super().__init__()
        self.family, self.width, self.ends = family, float(width), ends
        self.grid = nn.Parameter(torch.empty(count), requires_grad=trained)
        self.stored_inv_denominator = inv_denominator
        if inv_denominator is not None:  # only for faster-kan's state_dict
            self.inv_denominator = nn.Parameter(torch.empty(()), requires_grad=False)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        centres = torch.linspace(*self.ends, len(self.grid), device=self.grid.device)
        copy_full_tensor(self.grid, centres)
        if self.stored_inv_denominator is not None:
            self.inv_denominator.fill_(self.stored_inv_denominator)

    def basis(self) -> ops.Basis:
        return ops.Basis(self.family, width=self.width)

    def forward(self, x: Tensor) -> Tensor:
        return ops.expand(x, self.grid, self.basis())


class Coefficients(nn.Linear):
    """The weights of the bumps, as (outputs, inputs × bumps)."""

    def __init__(self, inputs: int, outputs: int, initialise: Callable[[Tensor], object]) -> None:
        self.initialise = initialise
        super().__init__(inputs, outputs, bias=False)

    def reset_parameters(self) -> None:
        self.initialise(self.weight)


class RadialLayer(nn.Module):
    """Layer norm, then a sum of bumps on every edge."""

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        use_layernorm: bool,
        bumps: Bumps,
        initialise: Callable[[Tensor], object],
    ) -> None:
        super().__init__()
        check_positive(input_dim=input_dim, output_dim=output_dim)
        if use_layernorm and input_dim == 1:
            raise ValueError("layer norm would erase a single input; set use_layernorm=False")
        self.input_dim, self.output_dim, self.use_layernorm = input_dim, output_dim, use_layernorm
        self.layernorm = nn.LayerNorm(input_dim) if use_layernorm else None
        self.rbf = bumps
        self.spline_linear = Coefficients(input_dim * len(bumps.grid), output_dim, initialise)

    def forward(self, x: Tensor, use_layernorm: bool = True) -> Tensor:
        bumps, linear, layernorm = self.rbf, self.spline_linear, self.layernorm
        if not (is_plain(bumps, Bumps) and is_plain(linear, Coefficients)):
            x = layernorm(x) if layernorm is not None and use_layernorm else x
            y: Tensor = linear(bumps(x).flatten(-2))
            return y
        weight = linear.weight
        if layernorm is not None and use_layernorm:
            x = take_input(x, weight)
            check_width(x, self.input_dim)
            check_alike(x, "the weight", weight)
            x = layernorm(x)
        weight = weight.reshape(self.output_dim, self.input_dim, -1)
        return ops.layer(x, bumps.grid, weight, None, None, bumps.basis())


class FastKANLayer(RadialLayer):
    """Gaussians exp(-((z - c) / h)²) of the layer-normed z, plus a linear layer on act(x).

    The num_grids centres c run from grid_min to grid_max, and h is their spacing.
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        grid_min: float = -2.0,
        grid_max: float = 2.0,
        num_grids: int = 8,
        use_base_update: bool = True,
        use_layernorm: bool = True,
        base_activation: Activation = F.silu,
        spline_weight_init_scale: float = 0.1,
    ) -> None:
        check_range("(grid_min, grid_max)", (grid_min, grid_max))
        if num_grids < 2:
            raise ValueError(f"num_grids must be at least 2, not {num_grids}")
        spacing = (grid_max - grid_min) / (num_grids - 1)
        bumps = Bumps("rbf", spacing / math.sqrt(2), (grid_min, grid_max), num_grids)
        initialise = partial(nn.init.trunc_normal_, std=spline_weight_init_scale)
        super().__init__(input_dim, output_dim, use_layernorm, bumps, initialise)
        self.grid_min, self.grid_max, self.num_grids = grid_min, grid_max, num_grids
        self.use_base_update, self.spline_weight_init_scale = (
            use_base_update,
            spline_weight_init_scale,
        )
        if use_base_update:
            is_class = isinstance(base_activation, type)
            self.base_activation = base_activation() if is_class else base_activation  # type: ignore[call-arg]
            self.base_linear = nn.Linear(input_dim, output_dim)

    def forward(self, x: Tensor, use_layernorm: bool = True) -> Tensor:
        y = super().forward(x, use_layernorm)
        if not self.use_base_update:
            return y
        base: Tensor = self.base_linear(activate(self.base_activation, x))  # type: ignore[arg-type]
        return y + base

    @torch.no_grad()
    def plot_curve(
        self,
        input_index: int,
        output_index: int,
        num_pts: int = 1000,
        num_extrapolate_bins: int = 2,
    ) -> tuple[Tensor, Tensor]:
        """Points (z, sum of the Gaussians at z) along one edge."""
        centres = self.rbf.grid
        beyond = num_extrapolate_bins * (centres[1] - centres[0])
        z = torch.linspace(centres[0] - beyond, centres[-1] + beyond, num_pts).to(centres)
        weight = self.spline_linear.weight.view(self.output_dim, self.input_dim, -1)
        return z, self.rbf(z) @ weight[output_index, input_index]


class FasterKANLayer(RadialLayer):
    """Bumps 1 - tanh²(z - c) of the layer-normed z.

    As in faster-kan, `exponent`, `inv_denominator`, `base_activation` and
    `spline_weight_init_scale` do not change the result, so `inv_denominator` is never trained.
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        grid_min: float = -1.2,
        grid_max: float = 0.2,
        num_grids: int = 8,
        exponent: int = 2,
        inv_denominator: float = 0.5,
        train_grid: bool = False,
        train_inv_denominator: bool = False,
        base_activation: Activation | None = F.silu,
        spline_weight_init_scale: float = 0.667,
        *,
        use_layernorm: bool = True,
    ) -> None:
        check_range("(grid_min, grid_max)", (grid_min, grid_max))
        check_positive(num_grids=num_grids)
        bumps = Bumps("rswaf", 1.0, (grid_min, grid_max), num_grids, train_grid, inv_denominator)
        super().__init__(input_dim, output_dim, use_layernorm, bumps, nn.init.xavier_uniform_)
        self.grid_min, self.grid_max, self.num_grids = grid_min, grid_max, num_grids
        self.inv_denominator = inv_denominator


class RadialNetwork(nn.Module):
    def __init__(
        self, layers_hidden: Sequence[int], layer: Callable[[int, int], nn.Module]
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layer(*shape) for shape in layer_shapes(layers_hidden))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return x


class FastKAN(RadialNetwork):
    """`FastKANLayer`s of the given widths, in `.layers`."""

    def __init__(
        self,
        layers_hidden: Sequence[int],
        grid_min: float = -2.0,
        grid_max: float = 2.0,
        num_grids: int = 8,
        use_base_update: bool = True,
        base_activation: Activation = F.silu,
        spline_weight_init_scale: float = 0.1,
        *,
        use_layernorm: bool = True,
    ) -> None:
        rest = use_base_update, use_layernorm, base_activation, spline_weight_init_scale

        def layer(inputs: int, outputs: int) -> nn.Module:
            return FastKANLayer(inputs, outputs, grid_min, grid_max, num_grids, *rest)

        super().__init__(layers_hidden, layer)


class FasterKAN(RadialNetwork):
    """`FasterKANLayer`s of the given widths, in `.layers`."""

    def __init__(
        self,
        layers_hidden: Sequence[int],
        grid_min: float = -1.2,
        grid_max: float = 1.2,
        num_grids: int = 8,
        exponent: int = 2,
        inv_denominator: float = 0.5,
        train_grid: bool = False,
        train_inv_denominator: bool = False,
        base_activation: Activation | None = None,
        spline_weight_init_scale: float = 1.0,
        *,
        use_layernorm: bool = True,
    ) -> None:
        grid = grid_min, grid_max, num_grids, exponent, inv_denominator
        rest = train_grid, train_inv_denominator, base_activation, spline_weight_init_scale

        def layer(inputs: int, outputs: int) -> nn.Module:
            return FasterKANLayer(inputs, outputs, *grid, *rest, use_layernorm=use_layernorm)

        super().__init__(layers_hidden, layer)
