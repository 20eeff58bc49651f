"""L-BFGS in its compact form (Byrd, Nocedal and Schnabel, 1994).

A KAN's loss is ill-conditioned and repays a long memory. torch's L-BFGS loops over its memory in
Python, which then takes longer than a small KAN's gradient; here it is a few matrix products.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_MEMORY = 100  # steps...
_MEMORY_VALUES = 1 << 25  # ...if they fit in this many numbers
_DECREASE, _FLATTENING = 1e-4, 0.9  # Wolfe's conditions
_TRIALS = 20


class LBFGS:
    def __init__(self, parameters: Sequence[Tensor], loss: Callable[[], Tensor]) -> None:
        self._parameters, self._loss = parameters, loss
        self._point = torch.cat([parameter.detach().flatten() for parameter in parameters]).double()
        self._memory = max(3, min(_MEMORY, _MEMORY_VALUES // (2 * len(self._point))))
        self._value, self._gradient = self._evaluate(self._point)
        self._forget()

    def iterate(self) -> bool:
        """Take one step. Returns False, and stays in place, if no step lowers the loss."""
        if self._search():
            return True
        remembered = len(self._moves)
        self._forget()
        return bool(remembered) and self._search()

    def is_repeatable(self) -> bool:
        """Return True if a second evaluation at the current point gives the same loss."""
        return self._evaluate(self._point)[0] == self._value

    def _forget(self) -> None:
        self._moves = self._changes = self._point.new_empty(0, len(self._point))
        self._products = self._point.new_empty(0, 0)  # moves @ changes.T; its upper half is used

    def _direction(self) -> Tensor:
        moves, changes, products, gradient = (
            self._moves,
            self._changes,
            self._products,
            self._gradient,
        )
        if not len(moves):
            return -gradient / gradient.abs().sum().clamp(min=1)
        solve = torch.linalg.solve_triangular
        first = solve(products, (moves @ gradient)[:, None], upper=True)[:, 0]
        scaled = (gradient - first @ changes) * (products[-1, -1] / changes[-1].square().sum())
        rest = products.diagonal() * first - changes @ scaled
        direction: Tensor = scaled + solve(products.T, rest[:, None], upper=False)[:, 0] @ moves
        return -direction

    def _search(self) -> bool:
        """Doubles and bisects the step until Wolfe's conditions hold. NaN counts as too far."""
        direction = self._direction()
        slope = float(direction @ self._gradient)
        short, long, length, found = 0.0, math.inf, 1.0, None
        for _ in range(_TRIALS if slope < 0 else 0):
            point = self._point.add(direction, alpha=length)
            value, gradient = self._evaluate(point)
            new_slope = float(direction @ gradient)
            if value < self._value + _DECREASE * length * slope and math.isfinite(new_slope):
                short, found = length, (point, value, gradient)
                if new_slope >= _FLATTENING * slope:
                    self._remember(point - self._point, gradient - self._gradient)
                    self._point, self._value, self._gradient = found
                    return True
            else:
                long = length
            length = min(2 * length, (short + long) / 2 if short else long / 4)
        if found:
            self._point, self._value, self._gradient = found
        self._place(self._point)
        return found is not None

    def _remember(self, move: Tensor, change: Tensor) -> None:
        first = int(len(self._moves) == self._memory)
        self._moves = torch.cat([self._moves[first:], move[None]])
        self._changes = torch.cat([self._changes[first:], change[None]])
        self._products = torch.nn.functional.pad(self._products[first:, first:], (0, 1, 0, 1))
        self._products[:, -1] = self._moves @ change

    def _evaluate(self, point: Tensor) -> tuple[float, Tensor]:
        self._place(point)
        loss = self._loss()
        torch.autograd.backward(loss)
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters]
        return loss.item(), torch.cat([gradient.flatten() for gradient in gradients]).double()

    @torch.no_grad()
    def _place(self, point: Tensor) -> None:
        parts = point.split_with_sizes([parameter.numel() for parameter in self._parameters])
        for parameter, part in zip(self._parameters, parts, strict=True):
            parameter.copy_(part.view(parameter.shape))
            parameter.grad = None
