"""`fit`, its L-BFGS, and the scikit-learn estimators."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from scipy.optimize import rosen
from sklearn.datasets import load_wine, make_friedman1
from sklearn.model_selection import train_test_split
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch import nn

import kanext
from kanext import KAN, KANClassifier, KANLinear, KANRegressor, fit
from kanext.lbfgs import LBFGS


def minimise(point, loss, iterations):
    search = LBFGS([point.requires_grad_()], lambda: loss(point))
    return all(search.iterate() for _ in range(iterations))


def test_lbfgs_solves_rosenbrock_with_more_steps_than_memory():
    point = torch.full((60,), -1.2, dtype=torch.float64)
    assert not minimise(
        point, lambda p: (100 * (p[1:] - p[:-1] ** 2) ** 2 + (1 - p[:-1]) ** 2).sum(), 1000
    )
    assert rosen(point.detach().numpy()) < 1e-15


def test_lbfgs_backs_away_from_nan():
    point = torch.tensor([30.0], dtype=torch.float64)
    minimise(point, lambda p: (p - p.log()).sum(), 50)
    assert point.item() == pytest.approx(1, abs=1e-6)


def test_it_reaches_the_ridge_solution():
    x, y, model = (
        torch.randn(40, 5).double(),
        torch.randn(40, 1).double(),
        nn.Linear(5, 1, bias=False),
    )
    fit(model.double(), x, y, weight_decay=0.1)
    expected = torch.linalg.solve(x.T @ x / 40 + 0.1 * torch.eye(5).double(), x.T @ y / 40)
    torch.testing.assert_close(model.weight.T, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("optimizer", ["lbfgs", "adam"])
@pytest.mark.parametrize("basis", ["bspline", "rbf", "rswaf"])
def test_regression_beyond_the_first_grid_and_classification(optimizer, basis):
    x = np.random.default_rng(0).uniform(-4, 4, (500, 2))
    y, options = np.sin(x[:, 0]) + x[:, 1] ** 2 / 16, {"optimizer": optimizer, "steps": 25}
    model = KAN([2, 3, 1], basis=basis)
    history = fit(model, x, y, **options)
    error = (model(torch.tensor(x).float())[:, 0] - torch.tensor(y)).square().mean()
    assert len(history.loss) == 25 and history.loss[-1] == pytest.approx(error.item(), rel=1e-2)
    assert error < 0.01
    assert fit(KAN([2, 3, 2], basis=basis), x, y > 0.3, **options).loss[-1] < 0.1


def test_whole_numbers_are_regression_for_one_output():
    x = torch.arange(1, 16)[:, None]
    assert fit(KANLinear(1, 1), x, x[:, 0] ** 2).loss[-1] < 1e-2


def test_validation_keeps_the_best_step():
    x, y, model = torch.rand(60, 4), torch.randn(60, 1), KAN([4, 8, 1])
    history = fit(model, x[:30], y[:30], validation=(x[30:], y[30:]), steps=8)
    assert min(history.validation_loss) < history.validation_loss[-1]
    assert (model(x[30:]) - y[30:]).square().mean().item() == pytest.approx(
        min(history.validation_loss)
    )


def test_a_seed_repeats_and_nothing_else_changes(capsys):
    x, y = torch.rand(65, 2), torch.rand(65)
    model = nn.Sequential(nn.BatchNorm1d(2), KAN([2, 3, 1])).eval()
    twin, state = copy.deepcopy(model), torch.get_rng_state()
    with torch.no_grad():
        first = fit(model, x, y, optimizer="adam", steps=4)
    assert not capsys.readouterr().err
    assert fit(twin, x, y, optimizer="adam", steps=4, progress=True) == first
    assert "4/4" in capsys.readouterr().err
    assert torch.equal(state, torch.get_rng_state()) and not model[0].training
    assert all(parameter.grad is None for parameter in model.parameters())


def test_divergence_sets_the_model_back():
    model, x = KAN([1, 3, 1]), torch.rand(20, 1)
    with pytest.raises(FloatingPointError, match="set back"):
        fit(model, x, x, optimizer="adam", lr=1e30)
    assert model(x).isfinite().all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": torch.zeros(9, 2)}, r"\(9, 2\) and \(10,\)"),
        ({"x": torch.zeros(10)}, "samples, features"),
        ({"x": torch.zeros(10, 3)}, "2 features"),
        ({"y": torch.arange(10)}, "classes are 0 to 2"),
        ({"y": torch.zeros(10)}, "or be integer classes"),
        ({"y": torch.zeros(10, 3) / torch.arange(10)[:, None].ne(4)}, "y holds NaN.* row 4"),
        ({"validation": (torch.zeros(2, 2), torch.tensor([0, 7]))}, "validation y"),
        ({"optimizer": "sgd"}, "optimizer"),
        ({"lr": 0.1}, "for optimizer='adam'"),
        ({"steps": 0}, "steps"),
        ({"sparsity": -1}, "sparsity"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        fit(KAN([2, 3]), **{"x": torch.zeros(10, 2), "y": torch.zeros(10).long()} | arguments)


@parametrize_with_checks([KANRegressor(steps=2), KANClassifier(steps=2)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_estimators_scale_their_data():
    x, y = make_friedman1(800, noise=1, random_state=0)
    x_train, x_test, y_train, y_test = train_test_split(1e4 * x + 1e6, 1e3 * y, random_state=0)
    assert KANRegressor(random_state=0).fit(x_train, y_train).score(x_test, y_test) > 0.9
    x_train, x_test, y_train, y_test = train_test_split(*load_wine(return_X_y=True), random_state=0)
    assert KANClassifier(random_state=0).fit(x_train, y_train).score(x_test, y_test) > 0.9


def test_frozen_parts_and_pruned_edges_stay():
    x = torch.rand(200, 6) * 2 - 1
    y, layer = x[:, 0].square() + x[:, 1], KANLinear(6, 1, enable_standalone_scale_spline=False)
    fit(layer, x, y, sparsity=0.01)
    front = nn.Sequential(KANLinear(6, 6), nn.BatchNorm1d(6)).requires_grad_(False).eval()
    model, before = nn.Sequential(front, kanext.prune(layer, x)), copy.deepcopy(front.state_dict())
    fit(model, x, y, steps=3)
    torch.testing.assert_close(front.state_dict(), before, rtol=0, atol=0)
    assert kanext.importance(model[1], x).inputs.count_nonzero() == 2


@pytest.mark.parametrize("seed", range(3))
def test_a_line_search_does_not_widen_grids(seed):
    torch.manual_seed(seed)
    x, model = torch.rand(300, 2) * 4 - 2, KAN([2, 5, 1], 8, widen_grid=True)
    assert fit(model, x, (x[:, 0].sin() + x[:, 1] ** 2 / 4).exp(), grid_updates=0).loss[-1] < 0.01
    assert model.layers[0].widen_grid and model.share_outside(x)["layers.0"] == 0


def test_dropout_needs_adam_and_follows_the_seed():
    model, x = nn.Sequential(nn.Dropout(), nn.Linear(4, 1)), torch.rand(20, 4)
    with pytest.raises(ValueError, match="dropout"):
        fit(model, x, x[:, 0])
    first, second = (fit(copy.deepcopy(model), x, x[:, 0], optimizer="adam") for _ in range(2))
    assert first == second


def test_data_frames_and_indices():
    frame = pd.DataFrame({"a": np.linspace(0, 1, 30), "b": np.arange(30) % 2 == 0})
    y = frame["a"] + frame["b"]
    assert fit(KAN([2, 1]), frame, y).loss[-1] < 1e-4
    with pytest.raises(ValueError, match="columns of x"):
        fit(KAN([2, 1]), frame, y, validation=(frame[["b", "a"]], y))
    model = nn.Sequential(nn.Embedding(30, 2), nn.Flatten(), KAN([2, 1]))
    assert fit(model, torch.arange(30)[:, None], y).loss[-1] < 1e-4


def test_an_estimator_withstands_an_outlier_and_continues_the_trend_beyond_its_data():
    x = np.random.default_rng(0).uniform(0, 10, (400, 2))
    y = 2 * x[:, 0] + np.sin(x[:, 1])
    x[0, 1] = 9999
    estimator = KANRegressor(random_state=0).fit(x[:300], y[:300])
    assert estimator.score(x[300:], y[300:]) > 0.99
    assert estimator.predict([[-50, 0]]) == pytest.approx(-100, rel=0.1)


@pytest.mark.parametrize("sign", [1, -1])
def test_regressor_fits_a_sum_of_heavy_tailed_inputs(sign):
    x = sign * np.random.default_rng(0).lognormal(0, 1.5, (300, 2))
    estimator = KANRegressor(steps=4, weight_decay=1e-6, random_state=0).fit(x, x.sum(1))
    assert estimator.score(x, x.sum(1)) > 0.999
    assert estimator.score(3 * x, 3 * x.sum(1)) > 0.99


@pytest.mark.parametrize("optimizer", ["lbfgs", "adam"])
def test_estimators_ignore_pandas_output_and_other_threads(optimizer):
    x, state = np.random.default_rng(0).random((40, 3)), torch.get_rng_state()

    def fit_and_predict(seed):
        estimator = KANRegressor(optimizer=optimizer, steps=1, random_state=seed)
        return estimator.fit(x, x.sum(1)).predict(x)

    def fit_with_other_settings(seed):
        torch.rand(1)
        with sklearn.config_context(transform_output="pandas"):
            return fit_and_predict(seed)

    expected = list(map(fit_and_predict, range(8)))
    assert torch.equal(torch.get_rng_state(), state)
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(fit_with_other_settings, range(8))), expected)


def test_lbfgs_accepts_random_numbers_that_do_not_affect_the_loss():
    model, x = nn.Linear(2, 1), torch.rand(20, 2)
    model.register_forward_pre_hook(lambda *_: torch.rand(1).tolist().clear())
    assert fit(model, x, x.sum(1), steps=1).loss[-1] < 1e-6


def test_nan_validation_loss_is_an_error():
    model, x = nn.Linear(1, 1), torch.rand(20, 1)
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].sqrt())
    with pytest.raises(FloatingPointError, match="validation_loss became nan"):
        fit(model, x, x, validation=(-x, x))


@pytest.mark.parametrize(
    ("layer_options", "fit_options"),
    [
        ({}, {}),
        ({"bias": True}, {"weight_decay": 1e-5}),
        ({"enable_standalone_scale_spline": False}, {"optimizer": "adam", "lr": 0.05}),
        ({"base_activation": nn.PReLU}, {}),
        ({"basis": "rbf"}, {"grid_updates": 0}),
    ],
    ids=str,
)
def test_second_fit_keeps_the_curves_where_it_has_no_samples(layer_options, fit_options):
    x = torch.linspace(-1, 1, 400)[:, None]
    first, model = (KAN([1, 1], 20, **layer_options) for _ in range(2))
    fit(first, x, (6 * x).sin(), steps=4)
    model.load_state_dict(first.state_dict())
    history = fit(model, x[300:], 3 * x[300:], steps=4, **fit_options)
    assert (model(x[:130]) - first(x[:130])).square().mean() < 1e-3
    assert history.loss[-1] < 0.9 * (first(x[300:]) - 3 * x[300:]).square().mean()


@pytest.mark.parametrize("offset", [0, 50])
def test_second_fit_extends_the_grid_to_new_samples(offset):
    x, model = torch.linspace(-1, 1, 400)[:, None], KAN([1, 1], 20)
    y = (6 * x).sin()
    fit(model, x[:200], y[:200], steps=4)
    assert fit(model, x[200:] + offset, y[200:], steps=6).loss[-1] < 1e-2
    assert (model(x[:130]) - y[:130]).square().mean() < 1e-3


@pytest.mark.parametrize("basis", ["bspline", "rbf"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_first_fit_shrinks_the_grid_to_the_samples(basis, dtype):
    layer = KANLinear(30, 30, basis=basis, dtype=dtype)
    x = torch.rand(50, 30) / 10
    fit(layer, x, x, optimizer="adam", steps=1)
    assert layer.grid.abs().max() < 0.25


def test_second_fit_keeps_the_curves_of_a_grouped_convolution():
    layer, x = kanext.KANConv1d(4, 6, 2, groups=2, grid_size=20), torch.rand(30, 4, 5) * 0.4
    nn.init.normal_(layer.spline_weight)
    expected, before = layer(x - 0.9).detach(), layer(x + 0.5).square().mean()
    assert fit(layer, x + 0.5, torch.zeros(30, 6, 4), steps=2).loss[-1] < 0.01 * before
    torch.testing.assert_close(layer(x - 0.9), expected, rtol=0, atol=1e-3)


def test_second_fit_on_the_same_samples_moves_the_hidden_grids():
    x = torch.cat([torch.randn(200, 1), torch.randint(2, (200, 1)), torch.ones(200, 1)], 1)
    model = KAN([3, 2, 1], 10, bias=True)
    fit(model, x, x.sum(1).sin(), steps=1)
    model.layers[0].bias.data += 5
    expected = copy.deepcopy(model)
    expected.update_grid(x)
    fit(model, x, x.sum(1).sin(), steps=1)
    torch.testing.assert_close(model.layers[1].grid, expected.layers[1].grid)


def test_an_estimator_with_the_attributes_of_0_1_0_still_predicts():
    x = np.linspace(0, 1, 30)[:, None]
    estimator = KANRegressor(hidden=(), steps=2, weight_decay=0).fit(x, x[:, 0])
    expected = estimator.predict([[0.5], [1.0]])
    del estimator.scaled_range_
    estimator.scaler_.clip = True
    np.testing.assert_allclose(estimator.predict([[0.5], [7.0]]), expected)
