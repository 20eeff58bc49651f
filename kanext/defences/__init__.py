"""Ways to train a more robust classifier, and the smoothed classifier."""

from kanext.defences.augment import Augment
from kanext.defences.objectives import (
    TRADES,
    AdversarialTraining,
    CertifiedTraining,
    Defence,
    NoiseTraining,
)
from kanext.defences.smoothing import ABSTAIN, Certificate, Smoothed

__all__ = [
    "ABSTAIN",
    "TRADES",
    "AdversarialTraining",
    "Augment",
    "Certificate",
    "CertifiedTraining",
    "Defence",
    "NoiseTraining",
    "Smoothed",
]
