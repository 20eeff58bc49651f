"""KANs as scikit-learn estimators."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import nn

from kanext.fitting import fit
from kanext.layers import KAN
from kanext.layers.arguments import as_tensor

_LEAST_TO_SPLIT = 50


class KANEstimator(BaseEstimator):  # type: ignore[misc]
    """A `KAN` with `hidden` widths, in `.model_`, on inputs that `.scaler_` maps to about [-1, 1].

    It is trained by `kanext.fit`. With `weight_decay="auto"` it tries several values, and keeps the
    one that does best on a fifth of the samples. Beyond the training range, outputs continue
    linearly.
    """

    _decays: tuple[float, ...]

    def __init__(
        self,
        hidden: Sequence[int] = (8,),
        *,
        grid_size: int = 5,
        spline_order: int = 3,
        basis: str = "bspline",
        optimizer: str = "lbfgs",
        steps: int = 10,
        sparsity: float = 0.0,
        weight_decay: float | str = "auto",
        random_state: Any = None,
    ) -> None:
        self.hidden, self.grid_size, self.spline_order = hidden, grid_size, spline_order
        self.basis, self.optimizer, self.steps = basis, optimizer, steps
        self.sparsity, self.weight_decay, self.random_state = sparsity, weight_decay, random_state

    def _fit(self, x: Any, y: Any, outputs: int) -> Self:
        if not isinstance(self.hidden, Sequence):
            raise ValueError(
                f"hidden must be a sequence of widths such as (8,), not {self.hidden!r}"
            )
        self.scaler_ = MinMaxScaler((-1, 1)).set_output(transform="default")
        x = self.scaler_.fit(_without_outliers(x)).transform(x)
        self.scaled_range_ = x.min(0), x.max(0)
        random = check_random_state(self.random_state)
        seed = int(random.randint(2**31 - 1))

        def trained(decay: float, rows: Any, **options: Any) -> tuple[KAN, Any]:
            # Other threads may be using the global generator.
            generator = torch.Generator().manual_seed(seed)
            model = self._create_model([x.shape[1], *self.hidden, outputs], generator)
            # Knots at the quantiles would crowd together, and follow the noise.
            options |= {"optimizer": self.optimizer, "steps": self.steps, "sparsity": self.sparsity}
            return model, fit(
                model,
                x[rows],
                y[rows],
                weight_decay=decay,
                grid_updates=0,
                progress=False,
                seed=generator,
                **options,
            )

        rows = random.permutation(len(x))
        held_out, rest = np.split(rows, [len(x) // 5])

        def held_out_loss(decay: float) -> float:
            return float(
                trained(decay, rest, validation=(x[held_out], y[held_out]))[1].validation_loss[-1]
            )

        self.weight_decay_: Any = self.weight_decay
        if self.weight_decay == "auto":
            self.weight_decay_ = (
                min(self._decays, key=held_out_loss) if len(x) >= _LEAST_TO_SPLIT else 1e-4
            )
        self.model_, self.history_ = trained(self.weight_decay_, rows)
        return self

    def _create_model(self, widths: list[int], generator: torch.Generator) -> KAN:
        options: dict[str, Any] = {
            "basis": self.basis,
            "bias": True,
            "dtype": torch.float64,
            "device": "meta",
        }
        model = KAN(widths, self.grid_size, self.spline_order, **options)
        # Outliers lie beyond the grid, where only the base term is left. SiLU is flat below it.
        model.layers[0].base_activation = nn.Identity()
        for layer in model.to_empty(device="cpu").layers:
            layer.reset_parameters(generator)
        return model

    @torch.no_grad()
    def _outputs(self, x: Any) -> torch.Tensor:
        """Splines fade out beyond their samples, so a secant of the model continues it there."""
        check_is_fitted(self)
        x = self.scaler_.transform(validate_data(self, x, reset=False, dtype=np.float64))
        # An estimator that 0.1.0 pickled has no range, and its scaler clips to this one.
        low, high = getattr(self, "scaled_range_", np.outer([-1, 1], np.ones(x.shape[1])))
        nearest = x.clip(low, high)
        outputs: torch.Tensor = self.model_(as_tensor(nearest))
        for column in np.flatnonzero((x != nearest).any(0) & (high > low)):
            rows = np.flatnonzero(x[:, column] != nearest[:, column])
            boundary, centre = nearest[rows], nearest[rows]
            centre[:, column] = (low[column] + high[column]) / 2
            distance = (x[rows] - boundary)[:, column] / (boundary - centre)[:, column]
            rise = self.model_(as_tensor(boundary)) - self.model_(as_tensor(centre))
            outputs[as_tensor(rows)] += rise * as_tensor(distance)[:, None]
        return outputs


class KANRegressor(RegressorMixin, KANEstimator):  # type: ignore[misc]
    __doc__ = KANEstimator.__doc__
    _decays = 3e-2, 1e-2, 1e-3, 1e-4, 1e-6

    def fit(self, X: Any, y: Any) -> Self:
        X, y = validate_data(self, X, y, dtype=np.float64, multi_output=True, y_numeric=True)
        self.target_shape_, columns = y.shape[1:], np.asarray(y, float).reshape(len(y), -1)
        self.target_scaler_ = StandardScaler().set_output(transform="default").fit(columns)
        return self._fit(X, self.target_scaler_.transform(columns), columns.shape[1])

    def predict(self, X: Any) -> Any:
        outputs = self._outputs(X).numpy()
        return self.target_scaler_.inverse_transform(outputs).reshape(-1, *self.target_shape_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class KANClassifier(ClassifierMixin, KANEstimator):  # type: ignore[misc]
    __doc__ = KANEstimator.__doc__

    _decays = 1e-2, 3e-3, 1e-3, 1e-4

    def fit(self, X: Any, y: Any) -> Self:
        X, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y holds only one class, and a classifier needs two or more")
        return self._fit(X, labels, len(self.classes_))

    def predict_proba(self, X: Any) -> Any:
        return self._outputs(X).softmax(1).numpy()

    def predict(self, X: Any) -> Any:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]


def _without_outliers(x: Any) -> Any:
    """One wild value must not squeeze all the others into a single cell."""
    low, high = np.quantile(x, [0.02, 0.98], axis=0)
    room = np.where(high > low, high - low, np.inf)
    return x.clip(low - room, high + room)
