"""`kanext.evaluate`."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor, nn

from kanext.attacks import Attack, Bounds, RobustnessWarning, randomness
from kanext.attacks.arguments import check_integer, check_model, check_number, checked_inputs
from kanext.attacks.balls import Norm
from kanext.attacks.bounds import checked_box
from kanext.attacks.probes import check_sample_independence, is_random
from kanext.attacks.victim import frozen
from kanext.certify.proofs import examined
from kanext.certify.stages import Stage, UnsupportedError
from kanext.certify.worst import starts_with_curves
from kanext.defences import Smoothed
from kanext.evaluation import checks, trials
from kanext.evaluation.batches import Data, batches
from kanext.evaluation.report import Report
from kanext.evaluation.scoring import Clean, Scorer
from kanext.modes import seeded


def evaluate(
    model: nn.Module,
    data: Data,
    eps: float | Iterable[float] | None = None,
    *,
    attacks: Attack | Iterable[Attack] | None = None,
    norm: Norm | None = None,
    bounds: Bounds = (0, 1),
    source: nn.Module | None = None,
    exhaustive: bool | None = None,
    certify: bool | None = None,
    uint8: bool = False,
    votes: int = 200,
    confidence: float = 0.95,
    batch_size: int = 256,
    seed: int = 0,
    advance: Callable[[int], object] | None = None,
    observe: Callable[[Tensor], object] | None = None,
) -> Report:
    """Attack `model` on `data`, count each sample's worst case, and check for masked gradients.

    Args:
        data: tensors (x, y), a Dataset, or a DataLoader or other iterable of such batches.
        eps: one budget or several, in the units of x.
        attacks: these in place of the default suite; at every `eps`, or else at their own.
        norm: "linf" or "l2"; by default that of `attacks`, or "linf".
        bounds: (low, high), each a number, a per-feature tensor or None. x must lie inside.
        source: make the examples on this model, and only score them on `model`.
        exhaustive: run every attack in full on every sample, to compare attacks, in place of
            dropping fooled samples. By default true for your own `attacks`.
        certify: also prove what can be proved, which gives a lower bound. By default this is done
            with the default suite, for L∞ budgets and a model that `kanext.certify` covers.
        uint8: round the examples to 8-bit images inside the budget before scoring them.
        votes: the calls behind each prediction of a random model.
        batch_size: for tensors and a Dataset. A DataLoader keeps its own.
        seed: gives every random number, in place of the attacks' own seeds.
        advance: gets the size of each finished batch.
        observe: gets each attack's examples for each batch; of all its samples if `exhaustive`.
    """
    check_model(model)
    maker = model if source is None else source
    check_model(maker, "source")
    check_integer("votes", votes, least=20 if isinstance(model, Smoothed) else 2)
    check_integer("batch_size", batch_size)
    check_integer("seed", seed, least=0)
    check_number("confidence", confidence, most=1 - 1e-9)
    if eps is None and attacks is None:
        raise ValueError("give the budgets, as in eps=[2 / 255, 8 / 255], or give attacks")
    if uint8 and not checks.bounds_are(bounds, 0, 1):
        raise ValueError(f"uint8=True is for images with the bounds (0, 1), got {bounds!r}")
    budgets = trials.checked_budgets(eps)
    own = [] if attacks is None else trials.checked_attacks(attacks)
    common_norm = trials.common_norm(norm, own)
    in_full = attacks is not None if exhaustive is None else exhaustive
    if attacks is not None and budgets and not own:
        raise ValueError("attacks is empty, so nothing would test eps; leave one of them out")

    if certify and common_norm != "linf":
        raise ValueError('certify=True proves "linf" budgets only')

    notes = ["Only the given attacks ran: the default suite may find more."] if own else []

    def prepare(x: Tensor, max_batch: int) -> Scorer:
        checked_box(checked_inputs(x), bounds)
        random = isinstance(model, Smoothed) or is_random(model, x, max_batch)
        noisy = random if maker is model else is_random(maker, x, max_batch)
        if not random and (budgets or own):  # attacks regroup the samples
            check_sample_independence(model, x, max_batch)
        by_default = attacks is None and common_norm == "linf" and maker is model
        stages = None
        if certify or by_default:
            stages, obstacle = _stages(model, x, random=random, required=bool(certify))
            if obstacle and certify is None:
                notes.append(f"Nothing is certified: {obstacle}.")
        curves = by_default and stages is not None and starts_with_curves(stages)
        planned = trials.own_trials(own, budgets)
        for budget in budgets if attacks is None else []:
            planned += trials.suite(
                budget,
                common_norm,
                random=noisy,
                transfer=maker is not model,
                exhaustive=in_full,
                curves=curves,
            )
        calls = votes if random else 1
        proves = stages is not None and certify is not False
        return Scorer(
            model, maker, planned, common_norm, bounds, in_full, uint8, calls, noisy, proves
        )

    scorer, parts, max_batch = None, [], 0
    seeds = torch.Generator().manual_seed(seed)
    device = next((tensor.device for tensor in chain(model.parameters(), model.buffers())), None)
    with (
        frozen(model),
        nullcontext() if maker is model else frozen(maker),
        torch.inference_mode(False),
        torch.no_grad(),
        seeded(seed),  # a DataLoader draws from it
    ):
        for x, y, batch_limit in batches(data, batch_size):
            if len(x) == 0:
                continue
            max_batch = max(max_batch, batch_limit)  # a loader's last batch may be smaller
            x = x.detach().to(device or x.device)
            generator = torch.Generator(x.device).manual_seed(randomness.draw_seed(seeds))
            # Anew for each batch, so that a random model's clean votes are the same in any call.
            with seeded(randomness.draw_seed(seeds), x.device):
                scorer = replace(
                    scorer or prepare(x, max_batch), max_batch=max_batch, observe=observe
                )
                parts.append(scorer.score(x, y.to(x.device), generator))
            if advance is not None:
                advance(len(x))
    if scorer is None:
        raise ValueError("data holds no samples")
    report = _report(scorer, parts, budgets, confidence, notes)
    for message in report.warnings.values():
        warnings.warn(message, RobustnessWarning, stacklevel=2)
    return report


def _stages(
    model: nn.Module, x: Tensor, *, random: bool, required: bool
) -> tuple[list[Stage] | None, str]:
    """The model's stages, or why it has none."""
    try:
        if random:
            raise UnsupportedError(f"proofs do not cover {type(model).__name__}: it is random")
        with examined(model, x) as stack:
            return stack.stages, ""
    except Exception as error:  # the model has run on x, so it is the tracing that failed
        if required:
            raise
        return None, str(error).partition("\n")[0]


def _report(
    scorer: Scorer,
    parts: list[tuple[Clean, list[trials.Record]]],
    budgets: list[float],
    confidence: float,
    notes: list[str],
) -> Report:
    def join(batches: Iterable[tuple[Tensor, ...]]) -> list[Tensor]:
        return [torch.cat(column) for column in zip(*batches, strict=True)]

    cleans, by_batch = zip(*parts, strict=True)
    clean = Clean(*join(cleans))
    records = [trials.Record(*join(by_trial)) for by_trial in zip(*by_batch, strict=True)]
    if scorer.source is not scorer.model:
        notes.append("The examples were made on another model: a direct attack is stronger.")
    if isinstance(scorer.model, Smoothed):
        notes.append(f"A prediction is a vote of {scorer.votes}; abstaining counts as wrong.")
    if scorer.uint8:
        notes.append("The examples were rounded to 8 bits.")
    failed_checks = checks.examine(scorer, clean, records)
    return Report(
        clean,
        scorer.trials,
        records,
        budgets=budgets,
        norm=scorer.norm,
        exhaustive=scorer.exhaustive,
        certified=scorer.certify and "broken-proof" not in failed_checks,
        confidence=confidence,
        warnings=failed_checks,
        notes=notes,
    )
