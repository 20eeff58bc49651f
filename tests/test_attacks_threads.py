"""Calls that overlap in threads leave the model, the generators and the warning filters intact."""

import copy
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
from classifiers import Then, counted, linear, points
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from kanext import certify, evaluate, modes
from kanext.attacks import PGD
from kanext.attacks.victim import frozen
from kanext.defences import Smoothed

TIMEOUT_SECONDS = 60
CALLS = {
    "attack": lambda model, x, y: PGD(0.1, steps=3)(model, x, y),
    "evaluate": lambda model, x, y: (
        evaluate(model, (x, y), attacks=PGD(0.1, steps=3)).worst[0.1].distance
    ),
    "smoothing": lambda model, x, y: Smoothed(model, 0.3).certify(x, draws=200).radius,
}


def create_model():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))


def get_flags(model):
    return [m.training for m in model.modules()], [p.requires_grad for p in model.parameters()]


def run_overlapping(model, first_call, second_call):
    """Return both results. The first call starts and ends before the second one does."""
    first_started, second_started, first_finished = (threading.Event() for _ in range(3))

    def order_threads(*_):
        if not first_started.is_set():
            first_started.set()
            assert second_started.wait(TIMEOUT_SECONDS)
        elif not second_started.is_set():
            second_started.set()
            assert first_finished.wait(TIMEOUT_SECONDS)

    with model.register_forward_pre_hook(order_threads), ThreadPoolExecutor(2) as pool:
        first_future = pool.submit(first_call)
        assert first_started.wait(TIMEOUT_SECONDS)
        second_future = pool.submit(second_call)
        first_future.add_done_callback(lambda _: first_finished.set())
        return first_future.result(), second_future.result()


@pytest.mark.parametrize("first_call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("second_call", CALLS.values(), ids=CALLS)
def test_overlapping_calls_give_their_sequential_results(first_call, second_call):
    model, x = create_model(), points(16, 4)
    y, wrapper = model.eval()(x).argmax(1), Then(model, torch.clone)
    wrapper.train(), model[0].bias.requires_grad_(False)
    expected = first_call(model, x, y), second_call(wrapper, x, y)
    flags, state = get_flags(wrapper), copy.deepcopy(model.state_dict())
    generator_state, filters = torch.get_rng_state(), list(warnings.filters)

    actual = run_overlapping(
        model, lambda: first_call(model, x, y), lambda: second_call(wrapper, x, y)
    )

    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert get_flags(wrapper) == flags
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert warnings.filters == filters


def test_proofs_and_attacks_in_a_thread_pool():
    model, x = create_model(), points(8, 4)
    y = model.eval()(x).argmax(1)
    calls = [CALLS["attack"], lambda *arguments: certify.verified(*arguments, 0.1)] * 20
    expected, flags = [call(model, x, y) for call in calls[:2]] * 20, get_flags(model.train())
    filters = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda call: call(model, x, y), calls))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert get_flags(model) == flags and warnings.filters == filters


@given(st.lists(st.integers(0, 3), min_size=1, max_size=6), st.randoms(use_true_random=False))
def test_contexts_may_exit_in_any_order(indices, random):
    left, right = create_model(), create_model()
    both = nn.Sequential(left, right)
    left[1].eval().requires_grad_(False)
    models, flags = [left, right, both, left[1]], get_flags(both)
    generator_state, active = torch.get_rng_state(), []
    for index in indices:
        stack = ExitStack()
        stack.enter_context(frozen(models[index]))
        stack.enter_context(modes.seeded(index))
        active.append((models[index], stack))
    random.shuffle(active)
    while active:
        assert not any(any(each) for model, _ in active for each in get_flags(model))
        active.pop()[1].close()
    assert get_flags(both) == flags
    assert torch.equal(torch.get_rng_state(), generator_state)


def test_unrelated_use_of_the_generator_does_not_make_a_model_random():
    model, batch_sizes = counted(Then(linear(4, 2), lambda z: (torch.rand(1), z)[1]))
    PGD(0.1, steps=100)(model, points(3, 4), torch.zeros(3))
    assert len(batch_sizes) < 2 * 100


def test_reseeding_the_global_generator_does_not_repeat_votes():
    model, x = linear(4, 2), points(3, 4)
    reseeding = Then(model, lambda z: (torch.manual_seed(0), z)[1])
    expected, actual = (
        Smoothed(each, 0.3).certify(x, draws=300, batch_size=3) for each in (model, reseeding)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
