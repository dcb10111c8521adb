"""Attribution of overfitting to features, by their Shapley values."""

from typing import Any, NamedTuple

from marginboost.ensemble.tree_shap.explainers import needs_covers, require_explainable
from marginboost.inspection.checks.base import ReviewContext, make_figure
from marginboost.inspection.datasets import LabelledRowDataset, RowDataset
from marginboost.sources.batches import Source
from marginboost.sources.sampling import sample_rows
from marginboost.tracking.compare import compare
from marginboost.tracking.contributions import Contributions, contributions
from marginboost.utils.errors import InputError
from marginboost.utils.formatting import format_number, join_with_and
from marginboost.utils.text_table import Grid

_MAX_ROWS = 10_000  # Per dataset. Shapley values are much slower to compute than scores.
_MAX_FEATURES = 5
_MAX_FEATURES_IN_SENTENCE = 3


class Attribution(NamedTuple):
    """The features that account for a change between two datasets."""

    names: list[str]
    figures: list[dict[str, Any]]
    grids: list[Grid]

    def format_clause(self, prefix: str) -> str:
        names = self.names[:_MAX_FEATURES_IN_SENTENCE]
        return f"{prefix} {join_with_and(names)}" if names else ""


def attribute_change(context: ReviewContext, dataset: RowDataset) -> Attribution:
    """Find the features whose mean margin contribution fell from the training set to `dataset`."""
    train = context.find_dataset(LabelledRowDataset, "train")
    if train is None:
        return Attribution([], [], [])
    try:
        baseline = _compute_contributions(context, train, train)
        comparison = compare(baseline, _compute_contributions(context, dataset, train))
    except InputError:  # Some models have no Shapley values, or none that are additive.
        return Attribution([], [], [])
    ranked_items = comparison.leading(None)
    top_items = [item for item in ranked_items if item.change.change < 0]
    names, figures, rows = [], [], []
    for item in top_items[:_MAX_FEATURES]:
        change = item.change
        figure = make_figure(change.change, change.interval, change.p_value)
        cells = map(format_number, (change.before, change.after, change.change))
        names.append(item.feature)
        figures.append({"feature": item.feature, "class": item.label} | figure)
        rows.append([item.name, *cells, " to ".join(map(format_number, change.interval or ()))])
    caption = f"{comparison.title}, by feature, on up to {_MAX_ROWS:,} random rows of each"
    grid = Grid(["feature", *comparison.names, "change", "95% interval"], rows, caption)
    return Attribution(list(dict.fromkeys(names)), figures, [grid] if rows else [])


def _compute_contributions(
    context: ReviewContext, dataset: RowDataset, train: RowDataset
) -> Contributions:
    """Return the contributions of `dataset`, cached in `context` for the other test sets."""
    if dataset not in context.contributions:
        model = require_explainable(dataset.model)
        context.contributions[dataset] = contributions(
            model,
            _draw_rows(dataset),
            rows=False,
            name=dataset.name,
            background=_draw_rows(train) if needs_covers(model) else None,
            weights_are_counts=dataset.options["weights_are_counts"],
            n_jobs=dataset.n_threads,
        )
    return context.contributions[dataset]


def _draw_rows(dataset: RowDataset) -> Source:
    return sample_rows(dataset.subsample.source, _MAX_ROWS, dataset.n_threads).source
