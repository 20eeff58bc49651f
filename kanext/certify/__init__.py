"""Proofs about a model: bounds on its outputs, robustness, and its slope."""

from kanext.certify.lipschitz import Lipschitz, lipschitz
from kanext.certify.proofs import output_bounds, verified
from kanext.certify.search import CurveSearch
from kanext.certify.stages import UnsupportedError
from kanext.certify.worst import WorstCase, worst_case

__all__ = [
    "CurveSearch",
    "Lipschitz",
    "UnsupportedError",
    "WorstCase",
    "lipschitz",
    "output_bounds",
    "verified",
    "worst_case",
]
