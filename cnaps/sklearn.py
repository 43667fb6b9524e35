"""The classifier and the regressor as scikit-learn estimators."""

import os
import warnings
from dataclasses import replace
from functools import lru_cache
from numbers import Number
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor

from cnaps.classifier import Classifier
from cnaps.compute.sharing import view_of
from cnaps.config.settings import SHIPPED
from cnaps.features.cache import FeatureCache
from cnaps.features.given import column_names
from cnaps.model import CNAPs
from cnaps.storage.models import model_file
from episodes.batches import as_batch

try:
    from scipy.sparse import issparse
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError:
    raise ModuleNotFoundError(
        'cnaps.sklearn needs scikit-learn 1.6: run `pip install ".[sklearn]"` in the cnaps checkout, '
        "or `pip install --upgrade scikit-learn`"
    ) from None

__all__ = ["FewShotClassifier", "FewShotRegressor"]


class _SharedCache(FeatureCache):
    """One for the process, since cross-validation copies its estimator. No pickle holds its features."""

    def __reduce__(self) -> str:
        return "_CACHE"


_CACHE = _SharedCache()


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """A few-shot classifier with calibrated probabilities, for `Pipeline`, `cross_val_score` and the like.

    `X` is N paths, PIL images or arrays of pixels, or else a matrix of features [N, d] from any model. With
    features, no model is opened and the parameters have no effect.

    Args:
        model: A shipped model's name, a model file, a run folder, or a `CNAPs`.
        frozen: If the model lets a task go without FiLM, as the shipped ones do, always go without. Each
            image is then embedded once for all folds. False answers just as `model.adapt` does.
        names: As in `CNAPs.adapt`, like `steps` and `seed`.
        device: Where a model that is given by name or path runs.

    Attributes:
        classes_: The sorted labels, which the columns of `predict_proba` follow.
        classifier_: The fitted `Classifier`, for sets, unknowns, heat maps and saving. Labels other than
            integers and strings become their positions in `classes_`.

    Examples:
        >>> from pathlib import Path
        >>> from sklearn.model_selection import cross_val_score
        >>> from cnaps.sklearn import FewShotClassifier
        >>> paths = sorted(Path("examples").glob("*/*.jpg"))
        >>> cross_val_score(FewShotClassifier("resnet18"), paths, [path.parent.name for path in paths], cv=3)
        array([1., 1., 1.])
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | CNAPs = SHIPPED[0],
        *,
        frozen: bool = True,
        names: Any = None,
        steps: int = 0,
        seed: int = 0,
        device: str = "cpu",
    ) -> None:
        self.model, self.frozen, self.names = model, frozen, names
        self.steps, self.seed, self.device = steps, seed, device

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Adapt to N examples with the labels `y` [N]. `groups` [N] are as in `CNAPs.adapt`.

        Raises:
            ValueError: If there are fewer than two classes, the lengths differ, or `X` can't be read.
        """
        if is_matrix := _is_matrix(X):
            checked, y = validate_data(self, _detached(X), y, dtype=np.float64)
            X = X if column_names(X) else checked
        else:
            self.__dict__.pop("n_features_in_", None)
            y = validate_data(self, y=y)
        check_classification_targets(y)
        classes, columns = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(
                "a classifier needs examples of at least two classes, and these are of one class"
            )
        labels = y if classes.dtype.kind in "iuU" or isinstance(classes[0], str) else columns
        if self.names is True and not (is_matrix or isinstance(classes[0], str)):
            warnings.warn(
                "names=True gains nothing from numbers. cross_val_predict and scikit-learn's ensembles "
                "number the sorted labels, so give names={0: 'first', 1: 'second', ...}",
                stacklevel=2,
            )
        if is_matrix:
            self.classifier_ = Classifier.from_features(X, labels, groups=groups)
        else:
            options = {"names": self.names, "groups": groups, "steps": self.steps, "seed": self.seed}
            self.classifier_ = self._model().adapt(_images(X, len(y)), labels, **options)
        self.classes_ = classes
        return self

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithms of `predict_proba`."""
        check_is_fitted(self)
        if not self.classifier_.task.reads_features:
            X = _images(X)
        elif not column_names(X):  # the classifier reads a table by name, in any order
            X = validate_data(self, _detached(X), dtype=np.float64, reset=False)
        # Normalised again in float64, since scikit-learn's metrics check that rows sum to 1.
        return self.classifier_.predict(X).log_probs.double().log_softmax(1).numpy()

    def predict_proba(self, X: Any) -> np.ndarray:
        """Calibrated probabilities [Q, way] of Q images or rows of features, as `fit` had."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest labels [Q]."""
        columns = self.predict_log_proba(X).argmax(1)
        return self.classes_[columns]

    def _model(self) -> CNAPs:
        model = _cached(self.model, self.device)
        if self.frozen and 0 in model.architecture.with_fallback(False).amounts:
            model.architecture = replace(model.architecture, amounts=(0.0,))
        return model


class FewShotRegressor(RegressorMixin, BaseEstimator):
    """`CNAPs.regress` for scikit-learn. `X` is N paths, PIL images or arrays of pixels.

    Args:
        model: As in `FewShotClassifier`, like `device`.

    Attributes:
        regressor_: What `CNAPs.regress` gave, whose predictions also have intervals.

    Examples:
        >>> from pathlib import Path
        >>> from cnaps.sklearn import FewShotRegressor
        >>> paths = sorted(Path("examples").glob("*/*.jpg"))
        >>> FewShotRegressor("resnet18").fit(paths, range(12)).predict(paths).shape
        (12,)
    """

    def __init__(self, model: str | os.PathLike[str] | CNAPs = SHIPPED[0], *, device: str = "cpu") -> None:
        self.model, self.device = model, device

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Learn the numbers `y` [N] of N images. `groups` [N] are as in `CNAPs.adapt`."""
        y = validate_data(self, y=y, y_numeric=True)
        self.regressor_ = _cached(self.model, self.device).regress(_images(X, len(y)), y, groups=groups)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The means [Q] of Q images."""
        check_is_fitted(self)
        estimate: Any = self.regressor_.predict(_images(X))
        return estimate.mean.numpy()


def _cached(model: str | os.PathLike[str] | CNAPs, device: str) -> CNAPs:
    """A view of the model that shares its features with other estimators."""
    if not isinstance(model, CNAPs):
        file = model_file(model).resolve()
        model = _opened(file, file.stat().st_mtime_ns, device)
    view = view_of(model)
    view.cache = view.cache or _CACHE
    return view


@lru_cache(maxsize=3)
def _opened(file: Path, modified: int, device: str) -> CNAPs:
    return CNAPs.load(file).to(device)


def _is_matrix(X: Any) -> bool:
    """Whether `X` is meant as features: a number lies within two axes of it."""
    if issparse(X):
        return True
    if hasattr(X, "__array__") and not isinstance(X, Tensor):
        X = np.asarray(X)
        if X.ndim == 2 and X.shape[1] > 1:  # whatever it holds, scikit-learn has the message for it
            return True
    for _ in range(2):
        if isinstance(X, list | tuple | Tensor | np.ndarray) and getattr(X, "ndim", 1) > 0:
            if not len(X):
                return True
            X = X[0]
    return isinstance(X, Number | np.bool_) or (isinstance(X, Tensor) and not X.ndim)


def _detached(X: Any) -> Any:
    return X.detach().cpu().double().numpy() if isinstance(X, Tensor) else X


def _images(X: Any, count: int | None = None) -> Tensor | list[Any]:
    """A table's one column of paths, as `ColumnTransformer` gives it, counts as a list."""
    if len(getattr(X, "shape", ())) == 2 and X.shape[1] == 1:
        X = np.asarray(X)[:, 0]
    elif len(getattr(X, "shape", ())) == 2:  # it would be read as one grey image
        raise ValueError(f"X is a matrix {list(X.shape)} of features, and this needs a list of images")
    return as_batch(X, count)
