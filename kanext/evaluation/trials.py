"""Which attacks run at which budgets, and in which order."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from torch import Tensor

from kanext.attacks import APGD, FGSM, PGD, Attack, Budgeted, Square
from kanext.attacks.arguments import check_choice, check_number
from kanext.attacks.balls import BALLS, Norm
from kanext.attacks.victim import suppress_robustness_warnings
from kanext.certify import CurveSearch


@dataclass(frozen=True)
class Trial:
    """An attack at one budget. A `reserve` runs only where gradients have proved useless."""

    attack: Attack
    reserve: bool = False

    @property
    def eps(self) -> float:
        return float(self.attack.eps) if isinstance(self.attack, Budgeted) else math.inf

    @property
    def name(self) -> str:
        """The attack's class, and the settings that are not its defaults."""
        changed = [
            f"{field.name}={value:.4g}" if isinstance(value, float) else f"{field.name}={value}"
            for field in fields(self.attack)
            if (value := getattr(self.attack, field.name)) != field.default
            and field.name not in ("eps", "norm")
        ]
        return " ".join([type(self.attack).__name__, *changed])


class Record(NamedTuple):
    """What one trial did to each sample (n,). The middle three count only if `tried`."""

    tried: Tensor
    correct: Tensor
    distance: Tensor  # the perturbation's L2 norm
    size: Tensor  # its norm in the evaluation's own
    proved: Tensor  # that no attack can succeed within the trial's budget

    def fooled(self, eps: float) -> Tensor:
        return self.tried & ~self.correct & (self.size <= eps)


def checked_budgets(eps: float | Iterable[float] | None) -> list[float]:
    """Distinct budgets in rising order."""
    if eps is None:
        return []
    values: Any = eps.tolist() if hasattr(eps, "tolist") else eps
    listed = isinstance(values, Iterable) and not isinstance(values, str)
    budgets = list(values) if listed else [values]
    if not budgets:
        raise ValueError("eps is empty")
    for budget in budgets:
        check_number("eps", budget, allow_zero=True)
    return sorted(set(map(float, budgets)))


def checked_attacks(attacks: Attack | Iterable[Attack]) -> list[Attack]:
    listed = list(attacks) if isinstance(attacks, Iterable) else [attacks]
    if isinstance(attacks, str) or not all(isinstance(attack, Attack) for attack in listed):
        raise TypeError(f"attacks must be a list such as [PGD(8 / 255)], got {attacks!r}")
    return listed


def common_norm(norm: Norm | None, attacks: Sequence[Attack]) -> Norm:
    """The one norm in which all budgets are measured."""
    check_choice("norm", norm, *BALLS, None)
    norms = {attack.norm for attack in attacks if isinstance(attack, Budgeted)}
    norms |= {norm} if norm else set()
    if len(norms) > 1:
        raise ValueError('budgets in "linf" and "l2" cannot be compared; evaluate each norm apart')
    return norms.pop() if norms else "l2" if attacks else "linf"


def adjusted(attack: Attack, **changes: Any) -> Attack:
    with suppress_robustness_warnings():  # the report warns
        return replace(attack, **changes)


def own_trials(attacks: Sequence[Attack], budgets: Sequence[float]) -> list[Trial]:
    """The user's attacks, each at its own budget or else at all `budgets`."""
    trials = []
    for attack in attacks:
        if budgets and isinstance(attack, Budgeted):
            trials += [Trial(adjusted(attack, eps=eps)) for eps in budgets]
        else:
            trials.append(Trial(attack))
    return sorted(trials, key=lambda trial: trial.eps)


def suite(
    eps: float, norm: Norm, *, random: bool, transfer: bool, exhaustive: bool, curves: bool
) -> list[Trial]:
    """The default attacks. FGSM and Square come last, where any success is a warning sign.

    `curves` is for a model that starts with a KAN layer.
    """
    first, one_step = APGD(eps, norm=norm), FGSM(eps, norm=norm)
    if transfer:  # the closer an example fits its source, the worse it may carry over
        return [Trial(first), Trial(PGD(eps, norm=norm)), Trial(one_step)]
    second = replace(first, loss="dlr", rivals=3 if random else 9)
    trials = [
        Trial(first),
        *([Trial(CurveSearch(eps))] if curves else []),
        Trial(second),
        Trial(one_step),
    ]
    short, long = Square(eps, norm=norm, queries=1000), Square(eps, norm=norm)
    if random:  # each step costs a call for every draw
        return [*trials, Trial(short)]
    if exhaustive:
        return [*trials, Trial(long)]
    return [*trials, Trial(short), Trial(long, reserve=True)]
