"""`fit`: regression and classification on tensors, with grid updates and a sparsity penalty."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import trange

from kanext.layers import whole
from kanext.layers.arguments import check_positive
from kanext.layers.curves import Curves
from kanext.layers.retention import CurveRetention
from kanext.lbfgs import LBFGS
from kanext.modes import drew_since, global_state, seeded, training_mode
from kanext.objective import Objective

_LBFGS_ITERATIONS = 20  # in a step


@dataclass
class History:
    """After each step: the mean squared error or cross-entropy, with no penalty in it."""

    loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)


def fit(
    model: nn.Module,
    x: Any,
    y: Any,
    *,
    optimizer: str = "lbfgs",
    steps: int = 20,
    lr: float | None = None,
    batch_size: int | None = None,
    grid_updates: int = 3,
    sparsity: float = 0.0,
    weight_decay: float = 0.0,
    validation: tuple[Any, Any] | None = None,
    progress: bool | None = None,
    seed: int | torch.Generator = 0,
) -> History:
    """Train any module in place. x and y are tensors or arrays with a sample in each row.

    Integer y, one for each sample, are classes if the model has several outputs; anything else is
    regression. A step is 20 iterations of "lbfgs" on all samples, or an epoch of "adam" in batches
    of `batch_size` (64). Grids are updated before each of the first `grid_updates` steps. With
    `validation`, the model ends as it was at the step with the least loss on those samples.
    Layers that are trained already keep their curves where x has no samples. An int `seed` also
    seeds dropout; a `torch.Generator` only orders the batches, and the global ones stay untouched.
    """
    check_positive(steps=steps, batch_size=1 if batch_size is None else batch_size)
    rates = {"grid_updates": grid_updates, "sparsity": sparsity, "weight_decay": weight_decay}
    for name, value in (rates | {"lr": lr or 0}).items():
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be finite and not negative, not {value}")
    if optimizer not in ("lbfgs", "adam"):
        raise ValueError(f"optimizer must be 'lbfgs' or 'adam', not {optimizer!r}")
    if optimizer == "lbfgs" and (lr, batch_size) != (None, None):
        raise ValueError("lr and batch_size are for optimizer='adam'; L-BFGS needs neither")
    frames = [each for each in (x, *(validation or ())[:1]) if hasattr(each, "columns")]
    if len({tuple(frame.columns) for frame in frames}) > 1:
        raise ValueError(
            f"validation x must have the columns of x, in that order: {list(x.columns)}"
        )
    objective = Objective(model, sparsity, weight_decay)
    data = objective.checked(x, y, "")
    held_out = None if validation is None else objective.checked(*validation, "validation ")
    generator = seed if isinstance(seed, torch.Generator) else torch.Generator().manual_seed(seed)
    batch_size = len(data[0]) if optimizer == "lbfgs" else batch_size or 64
    adam = partial(_adam, lr=1e-2 if lr is None else lr, batch_size=batch_size, generator=generator)
    history, kept = History(), copy.deepcopy(model.state_dict())

    bar = trange(steps, unit="step", disable=None if progress is None else not progress)
    # L-BFGS refuses noise, so it leaves the global generators to other threads.
    uses_global_generators = optimizer == "adam" and not isinstance(seed, torch.Generator)
    noise = (
        seeded(generator.initial_seed(), data[0].device)
        if uses_global_generators
        else nullcontext()
    )
    retention = CurveRetention(model, data[0], objective.is_data_parallel)
    with training_mode(model), noise, torch.enable_grad(), bar:
        for step in bar:
            if step < grid_updates and whole.curve_layers(model):
                retention.update_grids()
            if step < max(1, grid_updates):  # what an optimiser has learned is of the old grid
                take_step = (_lbfgs if optimizer == "lbfgs" else adam)(objective, *data)
            take_step()
            retention.restore_unsampled_curves()
            history.loss.append(objective.mean_loss(data, batch_size))
            if held_out:
                history.validation_loss.append(objective.mean_loss(held_out, batch_size))
            for name, losses in vars(history).items():
                if losses and not math.isfinite(losses[-1]):
                    model.load_state_dict(kept)
                    raise FloatingPointError(
                        f"the {name} became {losses[-1]} in step {step + 1}, so the model was set "
                        "back; scale x and y, or lower lr"
                    )
            if not held_out or history.validation_loss[-1] <= min(history.validation_loss):
                kept = copy.deepcopy(model.state_dict())
            bar.set_postfix(loss=history.loss[-1], refresh=False)
    model.load_state_dict(kept)
    model.zero_grad()
    return history


@contextmanager
def _widening_paused(model: nn.Module) -> Iterator[list[Curves]]:
    layers = [layer for layer in whole.curve_layers(model).values() if layer.widen_grid]
    try:
        for layer in layers:
            layer.widen_grid = False
        yield layers
    finally:
        for layer in layers:
            layer.widen_grid = True


def _lbfgs(objective: Objective, x: Tensor, y: Tensor) -> Callable[[], object]:
    """A line search needs one fixed function: grids widen between steps, and nothing is random."""
    search: LBFGS | None = None

    def step() -> None:
        nonlocal search
        with _widening_paused(objective.model) as layers:
            samples = whole.layer_samples(objective.model, x) if layers else {}
            widened = [layer.widen(samples[layer]) for layer in layers if layer in samples]
            if search is None or any(widened):
                state = global_state(x.device)
                search = LBFGS(objective.parameters, partial(objective.with_penalties, x, y))
                # Another thread may have drawn the numbers, so the loss must differ too.
                if drew_since(state, x.device) and not search.is_repeatable():
                    raise ValueError(
                        "L-BFGS cannot train under dropout or other noise; set optimizer='adam'"
                    )
            for _ in range(_LBFGS_ITERATIONS):
                if not search.iterate():
                    break

    return step


def _adam(
    objective: Objective,
    x: Tensor,
    y: Tensor,
    *,
    lr: float,
    batch_size: int,
    generator: torch.Generator,
) -> Callable[[], object]:
    optimizer = torch.optim.Adam(objective.parameters, lr, fused=True)

    def epoch() -> None:
        # Even sizes, because batch norm cannot train on a last batch of one.
        for rows in torch.randperm(len(x), generator=generator).tensor_split(
            -(-len(x) // batch_size)
        ):
            optimizer.zero_grad()
            torch.autograd.backward(objective.with_penalties(x[rows], y[rows]))
            optimizer.step()

    return epoch
