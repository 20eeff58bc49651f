"""`Trainer` trains on what it is given, or raises."""

import copy

import pytest
import torch
from torch import nn

from kanext.data import Split
from kanext.training import Trainer


@pytest.fixture
def split():
    return Split(torch.rand(8, 3), torch.arange(8) % 2)


def test_earlier_gradients_do_not_enter_first_step(split):
    expected = nn.Linear(3, 2)
    actual = copy.deepcopy(expected)
    actual(split.images).sum().mul(1000).backward()
    for model in (expected, actual):
        Trainer(model).epoch(split)
    assert torch.equal(actual.weight, expected.weight)


def test_nan_gradient_in_last_step_raises(split):
    model = nn.Linear(3, 2)
    model.weight.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(FloatingPointError, match="parameters NaN"):
        Trainer(model).epoch(split)


@pytest.mark.parametrize("method", [Trainer.epoch, Trainer.validate])
def test_negative_label_is_refused_and_int32_labels_work(split, method):
    trainer = Trainer(nn.Linear(3, 2))
    expected = method(copy.deepcopy(trainer), split)
    assert method(trainer, Split(split.images, split.labels.int())) == pytest.approx(expected)
    with pytest.raises(ValueError, match="labels must be >= 0, got -100"):
        method(trainer, Split(split.images, split.labels * -100))
