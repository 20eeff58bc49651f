"""Which functions a layer is built from."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

FAMILIES = ("bspline", "rbf", "rswaf")  # in the order of `Family` in csrc/layer.h


# (u, size) -> (*u.shape, size), where u is -1 and 1 at the grid's ends.
OwnBasis = Callable[[Tensor, int], Tensor]


class Basis(NamedTuple):
    family: str | OwnBasis
    degree: int = 0  # B-splines only
    width: float = 0.0  # radial bases only; 0 stands for the mean spacing of the centres

    def size(self, grid: Tensor) -> int:
        """The number of functions on these knots or centres."""
        return grid.shape[-1] - (self.degree + 1 if self.family == "bspline" else 0)
