"""The model under attack: frozen for the duration, and asked for input gradients only."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kanext.attacks.bounds import Box, compute_interior
from kanext.attacks.goals import Goal
from kanext.attacks.probabilities import SoftmaxRecorder, are_probabilities
from kanext.attacks.randomness import watch_generators
from kanext.modes import disable_parameter_gradients, in_mode

DRAWS = 16  # of a random model's noise, for each gradient
_RANDOMNESS_CALLS = 32  # with equal outputs, after which a model counts as deterministic
_WIDE_MARGIN = 2.0**-7  # of the range; it survives a cast to bfloat16 inside the model

# warnings.catch_warnings changes process-wide filters, which overlapping threads leave changed.
_warnings_enabled = ContextVar("warnings_enabled", default=True)


class RobustnessWarning(UserWarning):
    """A model may look more robust than it is."""


class NoGradientError(ValueError):
    """The model's output is not connected to its input by autograd."""


def warn_robustness(message: str, stacklevel: int) -> None:
    """Emit a `RobustnessWarning`; `stacklevel` counts from the caller, as in `warnings.warn`."""
    if _warnings_enabled.get():
        warnings.warn(message, RobustnessWarning, stacklevel=stacklevel + 1)


@contextmanager
def suppress_robustness_warnings() -> Iterator[None]:
    """Silence `warn_robustness` in this thread."""
    token = _warnings_enabled.set(False)
    try:
        yield
    finally:
        _warnings_enabled.reset(token)


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode without parameter gradients, then restore every flag."""
    # Custom autograd Functions compute weight gradients even under autograd.grad(loss, x).
    with disable_parameter_gradients(model), in_mode(model, training=False):
        yield


class Reading(NamedTuple):
    """The loss (N,) at some points, and whether the goal is reached there in every draw (N,)."""

    loss: Tensor
    reached: Tensor


class Victim:
    """Calls a classifier of batches like `x` on flattened rows, and checks what it answers.

    Losses and gradients are means over `draws` calls. Left at None, that is 1 unless the model
    may have used a generator and its output varies. `max_batch` is the largest batch
    that the model may get, and `box` holds the bounds of the inputs.
    """

    def __init__(
        self,
        model: nn.Module,
        x: Tensor,
        top_label: int,
        draws: int | None,
        *,
        max_batch: int = 2,
        box: Box | None = None,
    ) -> None:
        first = next((p.dtype for p in model.parameters() if p.is_floating_point()), x.dtype)
        self.shape = x.shape[1:]
        self.draws = draws or 0
        self.model = model
        self._clean, self._box, self._max_batch = x.detach(), box, max_batch
        self._dtype = first if first in (torch.float16, torch.bfloat16) else x.dtype
        self._top_label = top_label
        self._gives_probabilities: bool | None = None
        self._writes_to_input: bool | None = None
        self._probe: Tensor | None = None
        self._gradient_count, self._blocks_boundary_gradient = 0, False
        self._margin_fraction = 0.0

    def compute_output(self, x: Tensor) -> Tensor:
        """Return one draw of the model's output (N, classes), unchanged."""
        if self.draws:
            return self._call(x)
        may_have_drawn = watch_generators(self.model, x.device)
        output = self._call(x)
        # Another thread can advance the generators too, so the output must also vary.
        self.draws = DRAWS if may_have_drawn() and self._output_varies(x, output) else 1
        return output

    def logits(self, x: Tensor) -> Tensor:
        """One draw of the model's output, in the dtype of `x`. Probabilities become logarithms."""
        if self._gives_probabilities is None:
            output = self.compute_output(x)
            self._gives_probabilities = are_probabilities(output.detach())
            if not self._gives_probabilities:
                return output.to(x.dtype)
        return self._call(x, take_logarithms=self._gives_probabilities).to(x.dtype)

    @torch.no_grad()
    def _output_varies(self, x: Tensor, output: Tensor) -> bool:
        first = output.detach().clone()
        repeats = (self._call(x.detach()) for _ in range(_RANDOMNESS_CALLS))
        return not all(torch.allclose(first, repeat, 0, 0, equal_nan=True) for repeat in repeats)

    @torch.no_grad()
    def read(self, x: Tensor, goal: Goal) -> Reading:
        """Where the points `x` stand, with no gradient."""
        logits = self.logits(x)
        loss, reached = goal.loss(logits), goal.reached(logits)
        for _ in range(1, self.draws):
            logits = self.logits(x)
            loss, reached = loss + goal.loss(logits), reached & goal.reached(logits)
        return Reading(loss / self.draws, reached)

    def slope(self, x: Tensor, goal: Goal) -> tuple[Reading, Tensor]:
        """`read`, and the gradient of the loss. That may be a view: do not write to it."""
        reading, gradient = self._compute_mean_gradient(x, goal)
        self._gradient_count += 1
        if self._blocks_boundary_gradient or self._is_check_due():
            gradient = self._repair_boundary_gradient(x, goal, gradient)
        least, most = gradient.aminmax()  # read once at the end, so that a GPU need not wait
        size = torch.maximum(-least, most)
        self._probe = size if self._probe is None else torch.maximum(self._probe, size)
        return reading, gradient

    def _is_check_due(self) -> bool:
        """Looking for a blocked gradient makes a GPU wait, so the intervals double."""
        return self._gradient_count.bit_count() == 1

    def _repair_boundary_gradient(self, x: Tensor, goal: Goal, gradient: Tensor) -> Tensor:
        """Replace zero and non-finite entries on a bound by the gradient just inside that bound.

        clamp, hardtanh and relu have the gradient 0 at their limits, and sqrt an infinite one, so
        a feature on a bound could never leave it. Losses still come from `x` itself.
        """
        if self._box is None:
            return gradient
        is_known = self._blocks_boundary_gradient
        if not is_known:
            smallest, largest = gradient.abs().aminmax()
            if (smallest > 0) & (largest < math.inf):
                return gradient
        inner = torch.where(_is_usable(gradient), x, x.clamp(*self._interior))
        is_blocked = inner != x
        if not (is_known or is_blocked.any()):
            return gradient
        _, inner_gradient = self._compute_mean_gradient(inner, goal)
        is_blocked &= _is_usable(inner_gradient)
        self._blocks_boundary_gradient = is_known or bool(is_blocked.any())
        gradient = torch.where(is_blocked, inner_gradient, gradient)
        if self._is_check_due() and not self._margin_fraction and self._blocks_bound(x, gradient):
            self._margin_fraction = _WIDE_MARGIN
            del self._interior
            return self._repair_boundary_gradient(x, goal, gradient)
        return gradient

    def _blocks_bound(self, x: Tensor, gradient: Tensor) -> bool:
        """Return True if the lower or the upper bound has features, and none has a gradient."""
        is_on_bound = torch.stack([x < self._interior.low, x > self._interior.high]).flatten(1)
        has_gradient = is_on_bound & _is_usable(gradient).flatten()
        return bool((is_on_bound.any(1) & ~has_gradient.any(1)).any())

    def repair_halved_gradient(self, x: Tensor, goal: Goal, gradient: Tensor) -> Tensor:
        """Undo the factor 1/2 by which `maximum` and `minimum` split the gradient on a bound."""
        inner = x.clamp(*self._interior)
        if self.draws > 1 or torch.equal(inner, x):
            return gradient
        _, inner_gradient = self._compute_mean_gradient(inner, goal)
        is_halved = (inner != x) & torch.isclose(2 * gradient, inner_gradient, rtol=0.05, atol=0)
        return torch.where(is_halved, inner_gradient, gradient)

    @cached_property
    def _interior(self) -> Box:
        assert self._box is not None
        return compute_interior(self._box, self._clean, self._dtype, self._margin_fraction)

    def _compute_mean_gradient(self, x: Tensor, goal: Goal) -> tuple[Reading, Tensor]:
        loss, reached, gradient = self._one_slope(x, goal)
        if self.draws > 1:
            gradient = gradient.clone()
            for _ in range(1, self.draws):
                more_loss, also_reached, more_gradient = self._one_slope(x, goal)
                loss, reached = loss + more_loss, reached & also_reached
                gradient += more_gradient
            loss, gradient = loss / self.draws, gradient.div_(self.draws)
        return Reading(loss, reached), gradient

    def check_gradients(self) -> None:
        """NaN or zero gradients stop an attack, and the model would look robust."""
        if self._probe is None:
            return
        if self._probe.isnan():
            raise FloatingPointError("the model's input gradient holds NaN: it cannot be attacked")
        if self._probe == 0:
            message = "every input gradient was zero, so the attack did nothing; try Square"
            warn_robustness(message, stacklevel=3)

    def _call(self, x: Tensor, *, take_logarithms: bool = False) -> Tensor:
        """The model's first op may be in place, so it gets a copy until it has shown otherwise."""
        trusted = x.requires_grad and self._writes_to_input is False  # autograd would object
        given = x.to(self._dtype, copy=not trusted)
        # squeeze() in a model drops the batch dimension of a single sample, so that is duplicated.
        is_padded = len(x) == 1 < self._max_batch
        given = torch.cat([given, given]) if is_padded else given
        with SoftmaxRecorder() if take_logarithms else nullcontext() as recorder:
            output = self.model(given.view(len(given), *self.shape))
        if recorder is not None:
            output = recorder.compute_logarithms(output, x.dtype)
        checked = self._check_output(output, len(given))
        if x.requires_grad and self._writes_to_input is None:
            # The version misses a write through .data.
            same = given._version == 0 and torch.equal(given[0], x[0].to(self._dtype))
            self._writes_to_input = not same
        return checked[:1] if is_padded else checked

    def _one_slope(self, x: Tensor, goal: Goal) -> tuple[Tensor, Tensor, Tensor]:
        leaf = x.detach().requires_grad_()
        with torch.enable_grad():
            logits = self.logits(leaf)
            loss = goal.loss(logits)
            if not loss.requires_grad:
                raise NoGradientError(
                    "the model's output has no gradient: does its forward use no_grad() or "
                    "detach()? Square needs none."
                )
            (gradient,) = torch.autograd.grad(loss.sum(), leaf)
        return loss.detach(), goal.reached(logits.detach()), gradient

    def _check_output(self, output: object, count: int) -> Tensor:
        if not isinstance(output, Tensor):
            raise TypeError(f"the model must return logits, got {type(output).__name__}")
        if count == 1 and output.ndim == 1 and len(output) > 1:
            output = output[None]
        if output.ndim != 2 or len(output) != count or output.shape[1] < 2:
            raise ValueError(
                f"the model must return logits of shape ({count}, classes) with at least "
                f"2 classes, got {tuple(output.shape)}"
            )
        if not output.is_floating_point():
            raise TypeError(f"the model must return floating-point logits, got {output.dtype}")
        if self._top_label >= output.shape[1]:
            raise ValueError(
                f"got the label {self._top_label}, but the model has {output.shape[1]} classes"
            )
        return output


def _is_usable(gradient: Tensor) -> Tensor:
    return gradient.isfinite() & (gradient != 0)
