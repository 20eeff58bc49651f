from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from kanext import ops
from kanext.layers.arguments import check_positive
from kanext.layers.curves import ActivationClass, Curves
from kanext.layers.parallel import is_sharded
from kanext.layers.parts import activate, is_plain
from kanext.layers.resizing import resize_tensor
from kanext.ops.basis import OwnBasis
from kanext.ops.routing import take_input


class KANLinear(Curves):
    """A layer with a learned curve on every edge; it replaces efficient-kan's `KANLinear`.

    y[o] = Σᵢ base_weight[o, i] act(x[i]) + spline_scaler[o, i] Σⱼ spline_weight[o, i, j] Bⱼ(x[i])

    x is (..., in_features) and y is (..., out_features). Each edge has grid_size + spline_order
    functions Bⱼ: B-splines of degree spline_order on grid_size cells over grid_range, or, with
    basis "rbf" or "rswaf", bumps spread evenly over it and as wide as their spacing. `basis` may
    also be a function of your own; see docs/layers.md. With `widen_grid`, an input's range grows
    whenever x leaves it in training mode.
    """

    _version = 2  # of the state_dict; version 1 has no edge_mask

    def __init__(
        self,
        in_features: int,
        out_features: int,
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
        bias: bool = False,
        widen_grid: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_positive(in_features=in_features, out_features=out_features)
        super().__init__(
            in_features,
            (out_features, in_features),
            out_features if bias else 0,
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
        self.in_features, self.out_features = int(in_features), int(out_features)

    def forward(self, x: Tensor) -> Tensor:
        if self.widen_grid and self.training:
            self.widen(self.samples(x))
        activation, bias = self.base_activation, self.bias
        scaler, base = self.spline_scaler, self.base_weight
        if self.is_pruned:
            scaler, base = self.mask_edge_weights()  # type: ignore[assignment]
        if type(self) is not KANLinear and self._redefines_curves():
            values = self.b_splines(x).to(base.dtype)  # the grid may be more precise
            weight = self.scaled_spline_weight
            if self.is_pruned:  # an override may not apply it
                weight = weight * self.edge_mask[..., None].to(weight.dtype)
            y = F.linear(values.flatten(-2), weight.flatten(1), bias)
        else:
            is_fused = is_plain(activation, nn.SiLU)
            weights = self.spline_weight, scaler, base if is_fused else None
            y = ops.layer(x, self.get_sorted_grid(), *weights, self._basis(), bias)
            if is_fused:
                return y
        return y + F.linear(activate(activation, take_input(x, base)), base)

    def _redefines_curves(self) -> bool:
        """Subclasses of efficient-kan's layer override these, and expect forward to call them."""
        names = "b_splines", "scaled_spline_weight"
        return any(getattr(type(self), name) is not getattr(KANLinear, name) for name in names)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "is_pruned" not in state:
            self.infer_edge_mask()

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        """The layer is pruned afterwards exactly if the layer in `state` was."""
        if f"{prefix}edge_mask" in state:
            self._resize_to_pruned_state(state, prefix)
        elif f"{prefix}base_weight" in state:
            self.set_edge_mask(None)
        super()._load_from_state_dict(state, prefix, metadata, *args)
        if metadata.get("version") == 1 and f"{prefix}base_weight" in state:
            self.infer_edge_mask()

    def _resize_to_pruned_state(self, state: dict[str, Any], prefix: str) -> None:
        """Pruning removes nodes, and adds a mask and a bias."""
        mask, tensors = state[f"{prefix}edge_mask"], self.get_own_tensors()
        tensors.pop("edge_mask", None)
        if mask.ndim != 2 or any(prefix + name not in state for name in tensors):
            return
        shapes = {name: state[prefix + name].shape for name in tensors}
        leading_sizes = {"grid": mask.shape[1:], "bias": mask.shape[:1]}
        for name, shape in shapes.items():
            expected = leading_sizes.get(name, mask.shape)
            if len(shape) != tensors[name].ndim or shape[: len(expected)] != expected:
                return
        if mask.shape != self.base_weight.shape:
            is_smaller = mask.shape[0] <= self.out_features and mask.shape[1] <= self.in_features
            if not is_smaller or is_sharded(self.base_weight) or not self._owns_grid():
                return
            # The grid size is compared later, so the last dimensions stay.
            for name, tensor in tensors.items():
                leading = leading_sizes.get(name, mask.shape)
                resize_tensor(tensor, leading + tensor.shape[len(leading) :])
        self.out_features, self.in_features = mask.shape
        device = self.base_weight.device
        self.set_edge_mask(torch.ones_like(mask, device=device))
        if self.bias is None and f"{prefix}bias" in state and not is_sharded(self.base_weight):
            bias = self.base_weight.new_zeros(self.out_features)
            self.bias = nn.Parameter(bias, self.base_weight.requires_grad)

    @torch.no_grad()
    def infer_edge_mask(self) -> None:
        """Mask the all-zero edges, which is how version 1 of the formats stores pruned ones."""
        base, scaler = self.base_weight, self.spline_scaler
        if scaler is None or self.bias is None or base.is_meta or is_sharded(base):
            return
        mask = (base != 0) | (scaler != 0) | self.spline_weight.any(-1)
        if mask.any() and not mask.all():
            self.set_edge_mask(mask)

    def curve2coeff(self, x: Tensor, y: Tensor) -> Tensor:
        """Least-squares coefficients, shaped like `spline_weight`, of the curves through (x, y).

        x is (samples, in_features) and y is (samples, in_features, out_features).
        """
        if x.ndim != 2 or y.shape != (*x.shape, self.out_features):
            raise ValueError(
                f"x must be (samples, {self.in_features}) and y (samples, {self.in_features}, "
                f"{self.out_features}), not {tuple(x.shape)} and {tuple(y.shape)}"
            )
        inverse = torch.linalg.pinv(self.b_splines(x).transpose(0, 1).double(), rtol=1e-7)
        return torch.einsum("ijn,nio->oij", inverse, y.double()).to(y.dtype).contiguous()

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {super().extra_repr()}"
