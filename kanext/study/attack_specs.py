"""The tables under a study's `attacks`."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from kanext.attacks import APGD, BIM, CW, FGSM, PGD, Attack, Square
from kanext.attacks.balls import Norm
from kanext.study.fields import Pixels, Several, Table


class AttackSpec(Table):
    FORMAT_1_FIELDS = "samples"
    name: str
    samples: PositiveInt | None = None

    def build(self) -> list[tuple[float | None, Attack]]:
        """Each budget with its attack, if the table stands for a single attack."""
        return []

    def budgets(self) -> Sequence[float | None]:
        """The eps of each of its rows."""
        return getattr(self, "eps", [0.0 if self.name == "none" else None])

    def parts(self) -> list[Self]:
        """The pieces that are computed and stored apart, so that a new budget redoes no other."""
        return [self]

    def settings(self) -> dict[str, Any]:
        """The keys that tune the attack."""
        return self.model_dump(exclude={"name", "samples", "eps"}, exclude_none=True)


class _BudgetedSpec(AttackSpec):
    FORMAT_1_FIELDS = "samples norm"
    norm: Norm = "linf"
    eps: Several[Pixels]

    def parts(self) -> list[Self]:
        return [self.model_copy(update={"eps": [eps]}) for eps in self.eps]

    def build(self) -> list[tuple[float | None, Attack]]:
        kind = {"fgsm": FGSM, "bim": BIM, "pgd": PGD, "apgd": APGD, "square": Square}[self.name]
        return [(eps, kind(eps, **self.settings())) for eps in self.eps]


class _IterativeSpec(_BudgetedSpec):
    steps: PositiveInt = BIM.steps
    step_size: Annotated[Pixels, Field(gt=0)] | None = None


class FGSMSpec(_BudgetedSpec):
    name: Literal["fgsm"]


class BIMSpec(_IterativeSpec):
    FORMAT_1_FIELDS = "samples norm steps step_size"
    name: Literal["bim"]


class PGDSpec(_IterativeSpec):
    FORMAT_1_FIELDS = "samples norm steps step_size restarts"
    name: Literal["pgd"]
    restarts: PositiveInt = PGD.restarts


class APGDSpec(_BudgetedSpec):
    FORMAT_1_FIELDS = "samples norm steps loss rivals restarts"
    name: Literal["apgd"]
    steps: PositiveInt = APGD.steps
    loss: Literal["ce", "dlr"] = APGD.loss
    rivals: PositiveInt = APGD.rivals
    restarts: PositiveInt = APGD.restarts


class SquareSpec(_BudgetedSpec):
    FORMAT_1_FIELDS = "samples norm queries p"
    name: Literal["square"]
    queries: PositiveInt = Square.queries
    p: Annotated[float, Field(gt=0, le=1)] = Square.p


class CWSpec(AttackSpec):
    FORMAT_1_FIELDS = "samples steps rounds c kappa lr"
    name: Literal["cw"]
    steps: PositiveInt = CW.steps
    rounds: PositiveInt = CW.rounds
    c: PositiveFloat = CW.c
    kappa: NonNegativeFloat = CW.kappa
    lr: PositiveFloat = CW.lr

    def build(self) -> list[tuple[float | None, Attack]]:
        return [(None, CW(**self.settings()))]


class SuiteSpec(AttackSpec):
    """The worst case under `kanext.evaluate`'s default attacks."""

    FORMAT_1_FIELDS = "samples norm"
    name: Literal["suite"]
    norm: Norm = "linf"
    eps: Several[Pixels]


class CertifySpec(AttackSpec):
    """A smoothed model's certified accuracy at the L2 radii `eps`."""

    FORMAT_1_FIELDS = "samples norm draws alpha"
    name: Literal["certify"]
    norm: Literal["l2"] = "l2"
    eps: Several[Pixels]
    draws: PositiveInt = 10_000
    alpha: Annotated[float, Field(gt=0, le=0.5)] = 0.001

    @model_validator(mode="after")
    def _check_draws(self) -> Self:
        if self.alpha ** (1 / self.draws) <= 0.5:  # the lower bound of a unanimous vote
            raise ValueError(f"draws = {self.draws} can certify nothing at alpha = {self.alpha:g}")
        return self


class VerifySpec(AttackSpec):
    """The accuracy that `kanext.certify.verified` proves at the L∞ budgets `eps`."""

    name: Literal["verify"]
    eps: Several[Pixels]
    norm: ClassVar[Norm] = "linf"

    def parts(self) -> list[Self]:
        return [self.model_copy(update={"eps": [eps]}) for eps in self.eps]


ATTACKS: dict[str, type[AttackSpec]] = {
    "fgsm": FGSMSpec,
    "bim": BIMSpec,
    "pgd": PGDSpec,
    "apgd": APGDSpec,
    "square": SquareSpec,
    "cw": CWSpec,
    "suite": SuiteSpec,
    "certify": CertifySpec,
    "verify": VerifySpec,
}
AnyAttack = Annotated[
    FGSMSpec
    | BIMSpec
    | PGDSpec
    | APGDSpec
    | SquareSpec
    | CWSpec
    | SuiteSpec
    | CertifySpec
    | VerifySpec,
    Field(discriminator="name"),
]
