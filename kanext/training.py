"""The training loop, with the robustness paper's settings."""

import math
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kanext.attacks import randomness
from kanext.attacks.arguments import check_integer, check_model, check_number
from kanext.data import Split
from kanext.defences import Augment, Defence
from kanext.modes import in_mode, seeded, training_mode

LR = 1e-3


class Trainer:
    """Minimises cross-entropy, or the loss of `defence`, with AdamW on the model's device.

    `augment` changes each batch first. `seed` gives every random number, the model's included.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        seed: int = 0,
        batch_size: int = 64,
        lr: float = LR,
        weight_decay: float = 1e-4,
        defence: Defence | None = None,
        augment: Augment | None = None,
    ) -> None:
        check_model(model)
        check_integer("batch_size", batch_size)
        check_number("lr", lr)
        if not isinstance(defence, Defence | None):
            raise TypeError(f"defence must be one such as TRADES(), or None, got {defence!r}")
        if not isinstance(augment, Augment | None):
            raise TypeError(f"augment must be Augment(...) or None, got {augment!r}")
        self.model = model
        self.batch_size = batch_size
        self.defence, self.augment = defence, augment
        self.generator = torch.Generator().manual_seed(seed)
        # Unfused, the update of a KAN's many parameters takes longer than its backward pass.
        self.optimizer = torch.optim.AdamW(
            model.parameters(), lr=lr, weight_decay=weight_decay, fused=True
        )

    def epoch(self, data: Split, advance: Callable[[int], None] = lambda count: None) -> float:
        """Train on `data` once and return the mean loss. `advance` gets each batch's size."""
        _check_data(data)
        device = next(self.model.parameters()).device
        order = torch.randperm(len(data), generator=self.generator)
        noise = torch.Generator(device).manual_seed(randomness.draw_seed(self.generator))
        total = torch.zeros((), device=device)
        batches = list(order.split(self.batch_size))
        if len(batches[-1]) == 1 < self.batch_size:  # batch norm refuses a single sample
            batches[-2:] = [torch.cat(batches[-2:])]
        self.optimizer.zero_grad()  # of any backward pass before this call
        with training_mode(self.model), seeded(randomness.draw_seed(self.generator), device):
            for step, rows in enumerate(batches, self._steps_taken() + 1):
                loss = self._loss(*data.batch(rows, device), noise, step / len(batches))
                torch.autograd.backward(loss)
                self.optimizer.step()
                self.optimizer.zero_grad()
                total += loss.detach() * len(rows)
                advance(len(rows))
        mean = total.item() / len(data)
        if not math.isfinite(mean):
            raise FloatingPointError(f"training diverged: the loss is {mean}")
        if any(p.isnan().any() for p in self.model.parameters() if p.requires_grad):
            raise FloatingPointError("training diverged: the last step made parameters NaN")
        return mean

    def validate(self, data: Split) -> float:
        """The mean cross-entropy on `data`, in eval mode. Training goes on as if it had not run."""
        _check_data(data)
        device = next(self.model.parameters()).device
        with in_mode(self.model, training=False), torch.no_grad(), seeded(0, device):
            batches = (data.batch(rows, device) for rows in torch.arange(len(data)).split(512))
            total = sum(
                F.cross_entropy(self.model(x), _cast_labels(y), reduction="sum") for x, y in batches
            )
        return float(total) / len(data)

    def state(self) -> dict[str, Tensor]:
        """All that the next epoch depends on, as flat tensors for `restore`."""
        state = {f"model.{name}": value for name, value in self.model.state_dict().items()}
        for index, moments in self.optimizer.state_dict()["state"].items():
            state |= {f"optimizer.{index}.{name}": value for name, value in moments.items()}
        return state | {"generator.": self.generator.get_state()}

    def restore(self, state: dict[str, Tensor]) -> None:
        parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, value in state.items():
            part, name = key.split(".", 1)
            parts[part][name] = value
        moments: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, value in parts["optimizer"].items():
            index, name = key.split(".")
            moments[int(index)][name] = value
        self.model.load_state_dict(parts["model"])
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": dict(moments)})
        self.generator.set_state(parts["generator"][""])

    def _steps_taken(self) -> int:
        return max((int(moments["step"]) for moments in self.optimizer.state.values()), default=0)

    def _loss(self, x: Tensor, y: Tensor, noise: torch.Generator, epochs: float) -> Tensor:
        y = _cast_labels(y)
        if self.augment is not None:
            x = self.augment(x, noise)
        if self.defence is not None:
            return self.defence.after(epochs).loss(self.model, x, y, noise)
        return F.cross_entropy(self.model(x), y)


def _check_data(data: Split) -> None:
    if not isinstance(data, Split):
        raise TypeError(f"data must be kanext.data.Split(x, y), got {type(data).__name__}")
    if not 0 < len(data) == len(data.images):
        raise ValueError(f"data holds {len(data.images)} inputs and {len(data)} labels")
    if data.images.is_floating_point() and not all(map(math.isfinite, data.images.aminmax())):
        raise ValueError("data holds NaN or infinite values")
    if (minimum := data.labels.min().item()) < 0:  # cross_entropy would silently skip -100
        raise ValueError(f"data.labels must be >= 0, got {minimum}")


def _cast_labels(y: Tensor) -> Tensor:
    return y if y.is_floating_point() else y.long()
