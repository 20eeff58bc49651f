"""Signs that a model only looks robust."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kanext.attacks import FGSM, Attack, Budgeted
from kanext.defences import Smoothed
from kanext.evaluation.scoring import Clean, Scorer
from kanext.evaluation.trials import Record, Trial

_SHARE = 0.01  # of the samples, from which on a check fails
MASKING = ("zero-gradient", "one-step", "gradient-free")


def examine(scorer: Scorer, clean: Clean, records: Sequence[Record]) -> dict[str, str]:
    """A message for each check that fails, by the check's name."""
    found = {}
    correct = clean.predictions == clean.labels
    if (flat := int(clean.flat.sum())) and flat >= _SHARE * int(correct.sum()):
        if all(trial.attack.uses_gradients for trial in scorer.trials):
            advice = "Add Square, which needs none."
        else:
            advice = "Square decides there, and may miss examples that exist."
        found["zero-gradient"] = (
            f"The input gradient is zero or absent on {flat} of {int(correct.sum())} correctly "
            f"classified samples, so gradient attacks are blind. {advice}"
        )
    if scorer.votes > 1 and not isinstance(scorer.model, Smoothed):
        found["random"] = (
            "The model's output is random. Gradients were averaged over its noise and each "
            f"prediction is a vote of {scorer.votes}; a single call is easier to fool."
        )
    if scorer.votes == 1 and scorer.source is scorer.model:  # else any new attack is a new chance
        found |= _upsets(scorer.trials, records, correct)
    if scorer.source is scorer.model:
        found |= _unbounded(scorer.trials, records, correct)
    return found | _broken_proofs(scorer.trials, records) | _settings(scorer)


def _broken_proofs(trials: Sequence[Trial], records: Sequence[Record]) -> dict[str, str]:
    pairs = zip(trials, records, strict=True)
    if not any((own.proved & any_.fooled(t.eps)).any() for t, own in pairs for any_ in records):
        return {}
    return {
        "broken-proof": "An attack fooled a sample that was proved robust, so no certified "
        "accuracy is reported. The model does not compute what kanext.certify saw it do."
    }


def _settings(scorer: Scorer) -> dict[str, str]:
    """Attacks that cannot use their budget, whatever the model."""
    found: dict[str, str] = {}
    for trial in scorer.trials:
        if message := getattr(trial.attack, "shortfall", ""):
            found.setdefault("short-steps", message)
    largest = max((t.eps for t in scorer.trials if isinstance(t.attack, Budgeted)), default=0)
    if bounds_are(scorer.bounds, 0, 255) and 0 < largest < 1:
        found["units"] = (
            f"The bounds are 0 to 255 but eps is at most {largest:.4g}, less than one grey level. "
            "eps is in the units of x."
        )
    if scorer.uint8 and (small := [t.eps for t in scorer.trials if 0 < t.eps < 1 / 255]):
        found["units"] = f"eps {small[0]:.4g} is below 1/255, so rounding undoes every change."
    return found


def bounds_are(bounds: object, low: float, high: float) -> bool:
    if not isinstance(bounds, Sequence) or any(limit is None for limit in bounds):
        return False
    pairs = zip(bounds, (low, high), strict=False)
    return all((torch.as_tensor(limit) == value).all() for limit, value in pairs)


def _unbounded(
    trials: Sequence[Trial], records: Sequence[Record], correct: Tensor
) -> dict[str, str]:
    """With no budget, an attack that works reaches some other class."""
    wins = [r.fooled(math.inf) for t, r in zip(trials, records, strict=True) if t.eps == math.inf]
    if not wins:
        return {}
    if (count := int((correct & ~torch.stack(wins).any(0)).sum())) < _least(len(correct)):
        return {}
    return {
        "unbounded": f"An attack with no budget failed on {count} samples, so their accuracy "
        "shows its weakness, not their robustness. Give it more steps, rounds or kappa."
    }


def _least(samples: int) -> float:
    return max(2, _SHARE * samples)  # a single one is put down to chance


def _one_step(attack: Attack) -> bool:
    return isinstance(attack, FGSM) or getattr(attack, "steps", None) == 1


def _many_steps(attack: Attack) -> bool:
    return attack.uses_gradients and not _one_step(attack)


def _gradient_free(attack: Attack) -> bool:
    return not attack.uses_gradients


def _upsets(trials: Sequence[Trial], records: Sequence[Record], correct: Tensor) -> dict[str, str]:
    """Where a weak kind of attack fools samples on which every strong attack has failed."""

    def fooled_and_tried(kind: Callable[[Attack], bool], eps: float) -> tuple[Tensor, Tensor]:
        fooled, tried = torch.zeros(2, len(correct), dtype=torch.bool)
        for trial, record in zip(trials, records, strict=True):
            if kind(trial.attack):
                fooled |= record.fooled(eps)
                tried |= record.tried & (trial.eps == eps)
        return fooled, tried

    found = {}
    for name, weak, strong, text in (
        ("one-step", _one_step, _many_steps, "One step fooled {} samples that many steps"),
        (
            "gradient-free",
            _gradient_free,
            lambda attack: attack.uses_gradients,
            "A gradient-free attack fooled {} samples that gradient attacks",
        ),
    ):
        for eps in sorted({trial.eps for trial in trials}):
            beaten, tried = fooled_and_tried(strong, eps)
            count = int((fooled_and_tried(weak, eps)[0] & correct & tried & ~beaten).sum())
            if count >= _least(len(correct)):
                found[name] = (
                    f"{text.format(count)} did not, at eps {eps:.4g}. The gradients mislead or "
                    "those attacks are too short, and the true robust accuracy may be lower."
                )
                break
    return found
