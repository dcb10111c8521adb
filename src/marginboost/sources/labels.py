"""Functions of the labels alone: the stratified holdout split, and near-duplicate detection."""

import unicodedata
from collections.abc import Iterable

import numpy as np

from marginboost.sources.columns import Categorical, Category
from marginboost.utils.arrays import Bools, Ints


def encode_classes(labels: Iterable[Categorical]) -> Ints:
    """Return the class index of each row, given the `labels` of consecutive batches."""
    class_codes: dict[Category, int] = {}
    chunks = []
    for batch in labels:
        codes = [class_codes.setdefault(label, len(class_codes)) for label in batch.categories]
        dtype = np.int16 if len(class_codes) < 2**15 else np.int32
        chunks.append(batch.recode(codes, -1, dtype))
    return np.concatenate(chunks)


def make_holdout_mask(classes: Ints, fraction: float, seed: int) -> Bools:
    """Return a mask that selects `fraction` of each class, leaving it at least one training row.

    It uses a few bytes per row, and depends only on `classes` and `seed`. Rows of class -1 are
    never selected.
    """
    observed_classes = np.flatnonzero(np.bincount(classes[classes >= 0]))
    # Order the classes by first occurrence, so that renaming them does not change the split.
    class_order = sorted(observed_classes, key=lambda index: int(np.argmax(classes == index)))
    rng = np.random.default_rng(seed)
    is_held_out = np.zeros(len(classes), bool)
    n_seen = n_selected = 0
    for index in class_order:
        is_in_class = classes == index
        flags = np.zeros(np.count_nonzero(is_in_class), bool)
        n_seen += len(flags)
        # Rounding the running total keeps the fraction accurate over many small classes.
        count = min(round(fraction * n_seen) - n_selected, len(flags) - 1)
        flags[:count] = True
        n_selected += count
        is_held_out[is_in_class] = rng.permutation(flags)
    return is_held_out


def find_similar_labels(classes: Iterable[Category | None]) -> tuple[str, str] | None:
    """Return the first two labels that probably denote one class, such as `good` and `Good.`."""
    first_labels: dict[str, str] = {}
    for label in classes:
        if not isinstance(label, str) or len(label) < 2:  # `a` and `A` may be distinct.
            continue
        normalized = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        first_label = first_labels.setdefault("".join(filter(str.isprintable, normalized)), label)
        if first_label != label:
            return first_label, label
    return None
