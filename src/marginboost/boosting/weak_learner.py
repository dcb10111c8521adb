"""One round of a fitted model, as a weak learner."""

from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np

from marginboost.boosting import prediction
from marginboost.ensemble.forest import LEAF
from marginboost.ensemble.model import Ensemble
from marginboost.utils.arrays import Floats


class Round(Ensemble):
    """An `Ensemble` of one round, without the model's intercept, with predict methods."""

    @classmethod
    def from_ensemble(cls, model: Ensemble, index: int) -> Round:
        """Return the round of `model` at the zero-based `index`."""
        sliced = model.slice_rounds(index, index + 1)
        leaves = replace(sliced.leaves, intercept=np.zeros_like(sliced.leaves.intercept))
        info = replace(sliced.info, early_stopping_round=None, temperature=1.0, cutoff=None)
        return cls(sliced.trees, leaves, sliced.classes, sliced.schema, info, sliced.live)

    def __reduce__(self) -> tuple[Any, ...]:
        return Round, tuple(getattr(self, item.name) for item in fields(self))

    @property
    def feature_importances_(self) -> Floats:
        """Each feature's fraction of this round's gain.

        Returns
        -------
        importances : ndarray of shape (n_features_in_,)
            They sum to 1, unless the round has no split.
        """
        forest = self.forest
        assert forest is not None
        assert self.schema is not None
        if forest.gain is None:
            raise AttributeError("The model is from a release that did not store split gains.")
        is_split = forest.feature != LEAF
        n_features = len(self.schema.features)
        gains = np.bincount(forest.feature[is_split], forest.gain[is_split], n_features)
        return np.asarray(gains / (gains.sum() or 1.0))

    def predict(self, X: Any) -> Any:
        """Predict the class to which this round adds the highest score.

        Parameters
        ----------
        X : array-like, data frame, sparse matrix, path, DataFile or Dask collection
            The input samples.

        Returns
        -------
        labels : ndarray of shape (n_samples,)
            One of the model's labels for each row.
        """
        return self._predict_with(prediction.to_labels, X)

    def decision_function(self, X: Any) -> Any:
        """Compute this round's contribution to the model's `decision_function`.

        Parameters
        ----------
        X : array-like, data frame, sparse matrix, path, DataFile or Dask collection
            The input samples.

        Returns
        -------
        scores : ndarray of shape (n_samples,) or (n_samples, n_classes)
            The round's weight is included.
        """
        return self._predict_with(prediction.to_decisions, X)

    def _predict_with(self, transform: prediction.Transform, X: Any) -> Any:
        bound_transform = partial(transform, np.array(self.classes), self.info)
        return prediction.predict_rows(self, bound_transform, X, None, None, "the round")
