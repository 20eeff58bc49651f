"""The tables under a study's `trainings`, and its `augment`."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from kanext.attacks import FGSM, PGD
from kanext.attacks.balls import Norm
from kanext.attacks.victim import DRAWS
from kanext.defences import (
    TRADES,
    AdversarialTraining,
    Augment,
    CertifiedTraining,
    Defence,
    NoiseTraining,
)
from kanext.study.fields import Pixels, Table, named


class TrainingSpec(Table):
    name: str

    def build(self) -> Defence | None:
        return None

    def scoring(self) -> dict[str, int]:
        """The keys that change the scores, and leave the weights as they are."""
        return self.model_dump(include={"votes", "draws"})

    def label(self, trainings: Sequence["TrainingSpec"]) -> str:
        """The name, and the settings that tell this from other `trainings` of that name."""
        twins = [vars(other) for other in trainings if other.name == self.name]
        keys = [key for key, value in self if any(twin[key] != value for twin in twins)]
        return " ".join([self.name, *(f"{key}={vars(self)[key]}" for key in keys)])


class _BudgetedSpec(TrainingSpec):
    norm: Norm = "linf"
    eps: Pixels = 8 / 255

    @model_validator(mode="after")
    def _has_budget(self) -> Self:
        if self.norm == "l2" and "eps" not in self.model_fields_set:
            raise ValueError('norm = "l2" needs an eps; the default is meant for "linf"')
        return self


class StandardSpec(TrainingSpec):
    name: Literal["standard"]


class AdversarialSpec(_BudgetedSpec):
    FORMAT_1_FIELDS = "norm eps attack steps clean_share"
    name: Literal["adversarial"]
    attack: Literal["fgsm", "pgd"] = "pgd"
    steps: PositiveInt = 7
    clean_share: Annotated[float, Field(ge=0, le=1)] = AdversarialTraining.clean_share

    @field_validator("steps")
    @classmethod
    def _only_for_pgd(cls, steps: int, info: ValidationInfo) -> int:
        if info.data.get("attack") == "fgsm":
            raise ValueError('"fgsm" takes one step; leave this key out')
        return steps

    def build(self) -> Defence:
        pgd = PGD(self.eps, steps=self.steps, norm=self.norm)
        attack = pgd if self.attack == "pgd" else FGSM(self.eps, norm=self.norm)
        return AdversarialTraining(attack, clean_share=self.clean_share)


class TradesSpec(_BudgetedSpec):
    FORMAT_1_FIELDS = "norm eps steps beta"
    name: Literal["trades"]
    steps: PositiveInt = TRADES.steps
    beta: NonNegativeFloat = TRADES.beta

    def build(self) -> Defence:
        return TRADES(self.eps, steps=self.steps, beta=self.beta, norm=self.norm)


class CertifiedSpec(TrainingSpec):
    FORMAT_1_FIELDS = "eps clean_share warmup"
    name: Literal["certified"]
    eps: Pixels = CertifiedTraining.eps
    clean_share: Annotated[float, Field(ge=0, le=1)] = CertifiedTraining.clean_share
    warmup: NonNegativeFloat = CertifiedTraining.warmup

    def build(self) -> Defence:
        return CertifiedTraining(self.eps, clean_share=self.clean_share, warmup=self.warmup)


class SmoothingSpec(TrainingSpec):
    """Trained with noise, then scored as a smoothed classifier that takes `votes` votes."""

    FORMAT_1_FIELDS = "sigma"
    name: Literal["smoothing"]
    sigma: Annotated[Pixels, Field(gt=0)] = NoiseTraining.sigma
    votes: Annotated[int, Field(ge=20)] = 200
    draws: PositiveInt = DRAWS  # of the noise, behind each gradient of an attack

    def build(self) -> Defence:
        return NoiseTraining(self.sigma)


class AugmentSpec(Table):
    FORMAT_1_FIELDS = "rotation scale noise flip"
    rotation: Annotated[float, Field(ge=0, le=180)] = Augment.rotation
    scale: Annotated[float, Field(ge=0, le=0.9)] = Augment.scale
    noise: Pixels = Augment.noise
    flip: bool = Augment.flip

    def build(self) -> Augment:
        return Augment(**self.model_dump())


TRAININGS: dict[str, type[TrainingSpec]] = {
    "standard": StandardSpec,
    "adversarial": AdversarialSpec,
    "trades": TradesSpec,
    "certified": CertifiedSpec,
    "smoothing": SmoothingSpec,
}
AnyTraining = Annotated[
    StandardSpec | AdversarialSpec | TradesSpec | CertifiedSpec | SmoothingSpec,
    Field(discriminator="name"),
    BeforeValidator(named),
]
