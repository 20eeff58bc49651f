"""What linear layers and convolutions share: a learned curve on every edge."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, distributed, nn
from torch.types import Device

from kanext import ops
from kanext._torch_compat import can_bypass_dispatcher
from kanext.layers import grids, parallel
from kanext.layers.arguments import check_maximum, check_positive, check_range
from kanext.layers.materialization import MaterializedModule
from kanext.layers.resizing import resize_tensor
from kanext.layers.sampling import gather_samples
from kanext.ops.basis import OwnBasis
from kanext.ops.checks import HALF, check_alike, check_basis, check_family
from kanext.ops.reference import scaled
from kanext.ops.routing import take_input

ActivationClass = Callable[[], Callable[[Tensor], Tensor]]
# Initialization and refitting take time cubic in the number of basis functions.
MAX_GRID_SIZE, MAX_SPLINE_ORDER = 2048, 64


class GridUpdate(NamedTuple):
    """A new grid, and the coefficients that keep the curves on it."""

    grid: Tensor
    coefficients: Tensor


class Curves(MaterializedModule):
    """The curves base_weight act(x) + spline_scaler Σⱼ spline_weight[j] Bⱼ(x), and their grids.

    `edges` is (outputs, ..., inputs of a group). Each of the `inputs` has its own row of `grid`.
    """

    grid: Tensor  # (inputs, knots or centres)
    edge_mask: Tensor  # a buffer like base_weight, 0 at pruned edges and else 1; only if is_pruned
    _sharded_weight: Tensor | None = None  # while FSDP has replaced it with a temporary full copy
    # True if the knots are or were trainable, or were unsorted when assigned or loaded. Reading
    # them in each forward pass would synchronize with the GPU.
    _may_have_unsorted_knots = False

    def __init__(
        self,
        inputs: int,
        edges: Sequence[int],
        biases: int,
        grid_size: int,
        spline_order: int,
        scale_noise: float,
        scale_base: float,
        scale_spline: float,
        enable_standalone_scale_spline: bool,
        base_activation: ActivationClass,
        grid_eps: float,
        grid_range: Sequence[float],
        basis: str | OwnBasis,
        widen_grid: bool,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        check_positive(grid_size=grid_size, spline_order=spline_order)
        check_range("grid_range", grid_range)
        check_family(basis)
        if not 0 <= grid_eps <= 1:
            raise ValueError(f"grid_eps must be between 0 and 1, not {grid_eps}")
        self.grid_size, self.spline_order = int(grid_size), int(spline_order)
        self.scale_noise, self.scale_base, self.scale_spline = scale_noise, scale_base, scale_spline
        self.enable_standalone_scale_spline = enable_standalone_scale_spline
        self.grid_eps = grid_eps
        self.grid_range = float(grid_range[0]), float(grid_range[1])
        self.basis, self.widen_grid, self.is_pruned = basis, widen_grid, False

        def empty(*shape: int) -> Tensor:
            return torch.empty(shape, device=device, dtype=dtype)

        if not empty().is_meta:  # a stored model of any size loads
            check_maximum("grid_size", grid_size, MAX_GRID_SIZE)
            check_maximum("spline_order", spline_order, MAX_SPLINE_ORDER)
        points = grid_size + spline_order + (spline_order + 1 if basis == "bspline" else 0)
        grid = empty(inputs, points)
        self.register_buffer("grid", grid.float() if grid.dtype in HALF else grid)
        self.base_weight = nn.Parameter(empty(*edges))
        self.spline_weight = nn.Parameter(empty(*edges, grid_size + spline_order))
        self.spline_scaler = nn.Parameter(empty(*edges)) if enable_standalone_scale_spline else None
        self.bias = nn.Parameter(empty(biases)) if biases else None
        try:
            self.base_activation = base_activation()
        except TypeError as error:
            raise TypeError(
                f"base_activation must be a class such as nn.GELU, not {base_activation!r}"
            ) from error
        self.reset_parameters()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """In half precision, knots would move by a large part of a cell."""
        grid = dict(self.named_buffers(recurse=False)).get("grid")
        super()._apply(fn, recurse)
        if grid is not None and self.grid.dtype in HALF and self.grid.dtype != grid.dtype:
            self.grid = grid.to(self.grid.device, torch.float32)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "spline_weight":
            previous = getattr(self, name, None)
            is_unsharding = parallel.is_sharded(previous) and not parallel.is_sharded(value)
            if is_unsharding or parallel.is_sharded(value):
                vars(self)["_sharded_weight"] = previous if is_unsharding else None
        super().__setattr__(name, value)
        if name == "grid":
            self._detect_unsorted_knots()

    def _detect_unsorted_knots(self) -> None:
        grid, is_spline = self.grid, self.basis == "bspline"
        if isinstance(grid, nn.Parameter) or grid.requires_grad:
            self._may_have_unsorted_knots = is_spline
        elif not grid.is_meta and can_bypass_dispatcher([grid]):
            self._may_have_unsorted_knots = is_spline and bool((grid.diff() < 0).any())

    def get_sorted_grid(self) -> Tensor:
        """Return `grid` as the layer uses it: with B-spline knots in sorted order."""
        grid = self.grid
        if grid.requires_grad and self.basis == "bspline" and not self._may_have_unsorted_knots:
            self._may_have_unsorted_knots = True
        return grid.sort(stable=True).values if self._may_have_unsorted_knots else grid

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"is_pruned": False} | state)
        if "is_pruned" not in state:  # a pickle of 0.1.0
            self._detect_unsorted_knots()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """Take the grid size from `state`, which may be that of a refined layer."""
        grid, weight = state.get(f"{prefix}grid"), state.get(f"{prefix}spline_weight")
        if self._accepts_grid(grid, weight):
            self._resize_grid(grid.shape, weight.shape)  # type: ignore[union-attr]
        super()._load_from_state_dict(state, prefix, *args)
        self._detect_unsorted_knots()

    def _accepts_grid(self, grid: object, weight: object) -> bool:
        """Return True if these differ from this layer's tensors in the grid size at most."""
        if not (isinstance(grid, Tensor) and isinstance(weight, Tensor) and self._owns_grid()):
            return False
        return (
            not parallel.is_sharded(self.spline_weight)
            and weight.shape[:-1] == self.spline_weight.shape[:-1]
            and grid.shape[:-1] == self.grid.shape[:-1]
            and self._basis().size(grid) == weight.shape[-1] > self.spline_order
        )

    def _owns_grid(self) -> bool:
        return {"grid", "spline_weight"} <= self.get_own_tensors().keys()

    def get_own_tensors(self) -> dict[str, Tensor]:
        return dict(chain(self.named_buffers(recurse=False), self.named_parameters(recurse=False)))

    def _resize_grid(self, grid_shape: torch.Size, weight_shape: torch.Size) -> None:
        resize_tensor(self.grid, grid_shape)
        resize_tensor(self.spline_weight, weight_shape)
        self.grid_size = weight_shape[-1] - self.spline_order

    def _basis(self) -> ops.Basis:
        return ops.Basis(self.basis, self.spline_order if self.basis == "bspline" else 0)

    def samples(self, x: Tensor) -> Tensor:
        """The values that the curves meet in an input x, as (samples, inputs)."""
        x = take_input(x, self.spline_weight)
        check_alike(x, "the weight", self.spline_weight)
        check_basis(x, self.grid, self._basis())
        return x.reshape(-1, len(self.grid))

    @torch.no_grad()
    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Even out the grid and draw new weights, from efficient-kan's distribution."""
        if self.spline_weight.is_meta:
            return
        self.set_edge_mask(None)
        grid = grids.uniform_grid(
            self._basis(), *self.grid_range, self.grid_size, self.spline_order
        )
        parallel.copy_full_tensor(self.grid, grid)
        self._detect_unsorted_knots()
        kaiming_uniform = partial(nn.init.kaiming_uniform_, generator=generator)
        kaiming_uniform(self.base_weight, a=math.sqrt(5) * self.scale_base)
        shape, device = self.spline_weight.shape, self.spline_weight.device
        weight = torch.empty(shape, dtype=self.spline_weight.dtype, device=device)
        if self.basis == "bspline":
            # The least-norm spline through noise at the inner knots.
            inner = grid[self.spline_order : -self.spline_order]
            to_coefficients = torch.linalg.pinv(ops.expand(inner, grid, self._basis()))
            noise_shape = len(inner), shape[1:-1].numel(), shape[0]
            noise = torch.empty(noise_shape, dtype=self.grid.dtype, device=device)
            noise.uniform_(-0.5, 0.5, generator=generator)
            start = torch.einsum("jn,nio->oij", to_coefficients.to(noise), noise)
            weight.copy_(start.reshape(shape))
        else:
            weight.uniform_(-0.5, 0.5, generator=generator)
        weight.mul_(self.scale_noise / self.grid_size)
        if self.spline_scaler is None:
            weight.mul_(self.scale_spline)
        else:
            kaiming_uniform(self.spline_scaler, a=math.sqrt(5) * self.scale_spline)
        parallel.copy_full_tensor(self.spline_weight, weight)
        if self.bias is not None:
            self.bias.zero_()

    def b_splines(self, x: Tensor) -> Tensor:
        """The expanded basis: (..., inputs) -> (..., inputs, functions)."""
        return ops.expand(x, self.get_sorted_grid(), self._basis())

    @property
    def scaled_spline_weight(self) -> Tensor:
        return scaled(self.spline_weight, self.mask_edge_weights()[0])

    def set_edge_mask(self, mask: Tensor | None) -> None:
        if mask is not None:
            # Not bool: weight averaging does arithmetic on every buffer.
            self.register_buffer("edge_mask", mask.to(self.base_weight.dtype))
        elif self.is_pruned:
            del self.edge_mask
        self.is_pruned = mask is not None

    def mask_edge_weights(self) -> tuple[Tensor | None, Tensor]:
        """Return `spline_scaler` and `base_weight`, with zeros at pruned edges."""
        scaler, base = self.spline_scaler, self.base_weight
        if not self.is_pruned:
            return scaler, base
        mask = self.edge_mask.to(base.dtype)
        return mask if scaler is None else scaler * mask, base * mask

    @torch.no_grad()
    def update_grid(self, x: Tensor, margin: float = 0.01, *, synchronize: bool = True) -> None:
        """Move the grid to the input x, and refit the curves to their old values there.

        In a process group every rank must call this, and all use the samples of all ranks, unless
        `synchronize` is False.
        """
        samples = gather_samples(self.samples(x)) if synchronize else self.samples(x)
        self.adopt(self.refit_curves(self.compute_fitted_grid(samples, margin), samples))

    @torch.no_grad()
    def refine(self, grid_size: int, x: Tensor | None = None, *, synchronize: bool = True) -> None:
        """Cut the grid's range into `grid_size` cells, and refit the curves, on x if it is given.

        B-splines stay exactly the same if that is a multiple of the old size. `spline_weight` is
        resized in place. With x, `synchronize` is as in `update_grid`.
        """
        grid, samples = self.compute_refined_grid(grid_size), None
        if x is not None:
            samples = gather_samples(self.samples(x)) if synchronize else self.samples(x)
        self.adopt(self.refit_curves(grid, samples))

    def beyond_range(self, samples: Tensor) -> Tensor:
        inner = grids.inner(self._basis(), self.grid)
        return (samples < inner[:, 0]) | (samples > inner[:, -1])

    def compute_fitted_grid(self, samples: Tensor, margin: float) -> Tensor:
        _check_samples(samples)
        if not 0 <= margin < math.inf:
            raise ValueError(f"margin must be finite and not negative, not {margin}")
        options = self.grid_size, self.spline_order, self.grid_eps, margin
        return grids.fitted_grid(self._basis(), samples.to(self.grid.dtype), *options)

    def compute_refined_grid(self, grid_size: int) -> Tensor:
        check_positive(grid_size=grid_size)
        check_maximum("grid_size", grid_size, MAX_GRID_SIZE)
        if self._sharded_weight is not None or parallel.is_sharded(self.spline_weight):
            raise TypeError("a sharded spline_weight cannot be resized; refine before fully_shard")
        return grids.resized_grid(self._basis(), self.grid, grid_size - self.grid_size)

    def refit_curves(self, grid: Tensor, samples: Tensor | None) -> GridUpdate:
        """Fit the curves on `grid` to their values at `samples`, without changing the layer."""
        if not self._owns_grid():
            raise TypeError(
                "a grid cannot change under a pruned or parametrized spline_weight or grid; "
                "make it permanent first, with prune.remove or parametrize.remove_parametrizations"
            )
        if samples is not None:
            _check_samples(samples)
        _check_fits("grid", grid)
        # Under mixed precision, FSDP's full copy is less precise than the shards.
        weight = self.spline_weight if self._sharded_weight is None else self._sharded_weight
        transfer = grids.transfer(self._basis(), self.grid, grid, samples)
        coefficients = grids.apply_transfer(transfer, parallel.gather_tensor(weight))
        coefficients = coefficients.to(weight.dtype).contiguous()
        _check_fits("coefficients", coefficients)
        return GridUpdate(grid, coefficients)

    @torch.no_grad()
    def adopt(self, update: GridUpdate) -> None:
        self._resize_grid(update.grid.shape, update.coefficients.shape)
        self.grid.copy_(update.grid)
        parallel.copy_full_tensor(self.spline_weight, update.coefficients)
        if self._sharded_weight is not None:
            parallel.copy_full_tensor(self._sharded_weight, update.coefficients)

    @torch.no_grad()
    def widen(self, samples: Tensor) -> bool:
        """Stretch each range that the samples leave, alike in all processes; True if any was."""
        inner = grids.inner(self._basis(), self.grid)
        samples = torch.cat([samples, inner[:, :1].T])  # never empty
        samples = torch.where(samples.isfinite(), samples, inner[:, 0])
        ends = torch.stack([-samples.amin(0), samples.amax(0)])
        if parallel.get_world_size() > 1:
            distributed.all_reduce(ends, distributed.ReduceOp.MAX)
        least, most = -ends[0], ends[1]
        left = (self.beyond_range(least) | self.beyond_range(most))[:, None]
        if not left.any():
            return False
        wider = grids.widened_grid(self._basis(), self.grid, least, most)
        self.adopt(self.refit_curves(torch.where(left, wider, self.grid), None))
        return True

    def regularization_loss(
        self, regularize_activation: float = 1.0, regularize_entropy: float = 1.0
    ) -> Tensor:
        """Σm plus the entropy of m / Σm, where m is each edge's mean |coefficient|."""
        weight = self.spline_weight
        # The sum would overflow float16.
        sizes = weight.abs().mean(-1, dtype=torch.promote_types(weight.dtype, torch.float32))
        total = sizes.sum()
        shares = sizes / torch.where(total > 0, total, 1)
        entropy = -(shares * torch.where(shares > 0, shares, 1).log()).sum()
        return regularize_activation * total + regularize_entropy * entropy

    def extra_repr(self) -> str:
        return (
            f"grid_size={self.grid_size}, spline_order={self.spline_order}, basis={self.basis!r}, "
            f"bias={self.bias is not None}"
        )


def _check_samples(samples: Tensor) -> None:
    if samples.numel() == 0 or not torch.stack(samples.aminmax()).isfinite().all():
        raise ValueError("a grid needs samples, all finite: no NaN and no infinity")


def _check_fits(name: str, values: Tensor) -> None:
    if not values.isfinite().all():
        raise ValueError(
            f"nothing was changed: the new {name} would not be finite in {values.dtype}"
        )
