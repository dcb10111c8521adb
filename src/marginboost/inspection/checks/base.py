"""The protocol of a check, the context that it runs in, and its results."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from typing import Any, Literal, Protocol

from marginboost.inspection.datasets import Dataset, RowDataset, TracedDataset
from marginboost.inspection.features import FeaturePair, pair_features
from marginboost.inspection.score_summaries import ScoreSummaries
from marginboost.inspection.settings import Settings
from marginboost.inspection.sweeps import SweptRows, draw_swept_rows
from marginboost.inspection.thresholds import Limits
from marginboost.tracking.contributions import Contributions
from marginboost.tracking.conventions import Role
from marginboost.utils.arrays import Bools
from marginboost.utils.formatting import join_with_and
from marginboost.utils.text_table import Grid

type Status = Literal["pass", "warn", "fail", "not assessed"]

STATUS_ORDER = ("fail", "warn", "pass", "not assessed")
_STATUS_VERBS: dict[Status, tuple[str, str]] = {  # Singular and plural.
    "fail": ("fails", "fail"),
    "warn": ("warns", "warn"),
    "pass": ("passes", "pass"),
    "not assessed": ("was not assessed", "were not assessed"),
}


class Reason(StrEnum):
    """The code that states why a check has its status. Its value is its name in lower case."""

    # Any check.
    OK = auto()
    NOT_SIGNIFICANT = auto()  # The difference could be due to chance.
    NO_ROWS = auto()  # Only traces were passed.
    MISSING_DATASET = auto()  # No dataset has the role, labels or features that the check needs.
    # skill
    NO_SKILL = auto()
    MAJORITY_CLASS_PREDICTED = auto()
    LOSS_ABOVE_BASELINE = auto()
    SINGLE_CLASS = auto()
    TOO_FEW_ROWS = auto()
    TRAINING_DATA_ONLY = auto()
    REVERSED_RANKING = auto()
    BELOW_REFERENCE = auto()
    # overfit
    LOSS_INCREASE = auto()
    LOSS_INCREASE_WITH_DRIFT = auto()
    LOSS_INCREASE_UNTESTED = auto()  # Traces have no rows for a paired test.
    LOSS_STILL_FALLING = auto()
    SINGLE_ROUND = auto()
    AVERAGING_MODEL = auto()
    ROUND_DEPENDENT_CUTOFF = auto()
    # calibration
    RATE_MISMATCH = auto()
    OVERCONFIDENT = auto()
    UNDERCONFIDENT = auto()
    REVERSED_PROBABILITIES = auto()
    GRADE_MISMATCH = auto()
    CLASS_WEIGHTED_MODEL = auto()
    VOTING_MODEL = auto()  # Only in pickled reviews.
    NO_PROBABILITIES = auto()
    # fragile
    FRAGILE_DECISIONS = auto()
    MINORITY_CLASS_NOT_PREDICTED = auto()
    UNSCALED_SCORES = auto()
    # segments
    WEAK_SEGMENT = auto()
    SINGLE_SEGMENT = auto()
    SINGLE_CLASS_SEGMENTS = auto()
    # drift
    SCORE_DRIFT = auto()
    FEATURE_DRIFT = auto()
    DECISION_DRIFT = auto()
    TRAINING_DATA_MEMORIZED = auto()
    # duplicates
    DUPLICATE_ROWS = auto()
    SHARED_GROUPS = auto()
    TRAINING_DATA_DEDUPLICATED = auto()
    # inputs
    FAULTY_INPUTS = auto()
    UNUSUAL_INPUTS = auto()  # They differ from the reference's, but may be or are correct.
    # leakage
    SUSPECTED_LEAK = auto()
    TRAINING_LEAK = auto()
    TRUSTED_FEATURES = auto()
    # monotone
    REVERSED_EFFECT = auto()
    ROW_VIOLATIONS = auto()
    NO_CONSTRAINTS = auto()
    # challenger
    CHALLENGER_BETTER = auto()
    CHALLENGER_MIXED = auto()
    CHALLENGER_WORSE = auto()
    NO_CHALLENGER = auto()


@dataclass(frozen=True)
class Finding:
    """The result of a check on the dataset named `sample`."""

    sample: str
    status: Status
    reason: Reason
    sentence: str
    advice: str = ""  # The recommended action, which applies unless the status is a pass.
    figures: Mapping[str, Any] = field(default_factory=dict)  # Numbers, or see `make_figure`.
    grids: Sequence[Grid] = ()  # The tables that support the finding.
    severity: float = 0.0  # Of two findings with one status, the summary quotes the higher.

    @property
    def is_alarm(self) -> bool:
        return self.status in ("warn", "fail")


@dataclass(frozen=True)
class Check:
    """The result of one check of a review, over all samples.

    Attributes
    ----------
    name : str
        The check, such as `"overfit"`.
    question : str
        The question that it answers.
    status : {"pass", "warn", "fail", "not assessed"}
        The worst status among its samples.
    reason : str
        A code for the cause of that status, such as `"loss_increase"` or `"no_challenger"`.
    sentence : str
        The result on the worst sample, with its figures and the number of such samples.
    advice : str
        The recommended action; empty for a pass. Of a cause's symptoms, only the first has any,
        which is the cause's.
    findings : tuple
        One for each sample, with a `sample`, `status`, `reason`, `sentence` and `figures`.
    """

    name: str
    question: str
    status: Status
    reason: Reason
    sentence: str
    advice: str
    findings: tuple[Finding, ...] = field(repr=False)


class CheckNotApplicable(Exception):
    """Raised by a check that cannot run on these inputs. Its status is then "not assessed"."""

    def __init__(self, reason: Reason, sentence: str) -> None:
        super().__init__(reason, sentence)
        self.reason = reason
        self.sentence = sentence


class ReviewCheck(Protocol):
    """A check. To add one, implement this protocol and list it in `assembly.CHECKS`."""

    name: str
    question: str

    def run(self, context: ReviewContext) -> Sequence[Finding]:
        """Return a finding for each dataset evaluated, or raise `CheckNotApplicable`."""


@dataclass(frozen=True)
class ReviewContext:
    """The inputs of a review, and the caches that its checks share.

    `pool` has the rows of all small test sets, if there are several.
    """

    datasets: Sequence[RowDataset | TracedDataset]
    limits: Limits
    settings: Settings = field(default_factory=Settings)
    summaries: ScoreSummaries | None = None  # None if there are only traces.
    challenger: Any = None  # A `Model`, or anything with `predict_proba`.
    pool: RowDataset | None = None
    copy_masks: dict[Dataset, Bools] = field(default_factory=dict, repr=False)
    contributions: dict[RowDataset, Contributions] = field(default_factory=dict, repr=False)
    _results: dict[str, Check] = field(default_factory=dict, repr=False)
    _swept_rows: dict[RowDataset, SweptRows] = field(default_factory=dict, repr=False)
    _pairs: dict[RowDataset, list[FeaturePair]] = field(default_factory=dict, repr=False)

    def run_check(self, check: ReviewCheck) -> Check:
        """Return the result of `check`, which is cached so that other checks can depend on it."""
        if check.name not in self._results:
            try:
                findings = tuple(check.run(self))
                result = self._summarize_findings(findings)
            except CheckNotApplicable as error:
                findings, result = (), Finding("", "not assessed", error.reason, error.sentence)
                has_new_rows = any(dataset.role != "train" for dataset in self.datasets)
                if error.reason is Reason.MISSING_DATASET and self.copy_masks and not has_new_rows:
                    result = replace(result, sentence="No row is left once the copies are removed.")
            advice = "" if result.status == "pass" else result.advice
            outcome = result.status, result.reason, result.sentence, advice
            self._results[check.name] = Check(check.name, check.question, *outcome, findings)
        return self._results[check.name]

    def get_finding(self, check: ReviewCheck, dataset: Dataset) -> Finding | None:
        findings = self.run_check(check).findings
        return next((finding for finding in findings if finding.sample == dataset.name), None)

    def _summarize_findings(self, findings: Sequence[Finding]) -> Finding:
        """Return the worst finding, with the number of samples of each status appended."""
        worst = find_worst(findings)
        pool_name = self.pool and self.pool.name
        statuses = Counter(finding.status for finding in findings if finding.sample != pool_name)
        if statuses.total() < 2:
            return worst
        counts = [
            f"{statuses[status]:,} {verbs[statuses[status] > 1]}"
            for status, verbs in _STATUS_VERBS.items()
            if statuses[status]
        ]
        text = f" Of {statuses.total():,} samples, {join_with_and(counts)}."
        if len(statuses) == 1:
            verb = _STATUS_VERBS[next(iter(statuses))][1]
            subject = "Both" if statuses.total() == 2 else f"All {statuses.total():,}"
            text = f" {subject} samples {verb}."
        if pool_name is not None and statuses["not assessed"]:
            text = f"{text[:-1]} alone."
        return replace(worst, sentence=worst.sentence + text)

    def select_datasets[D: Dataset](self, dataset_type: type[D], *roles: Role | None) -> list[D]:
        """Return the instances of `dataset_type` that have one of `roles`; by default, any role."""
        datasets = [dataset for dataset in self.datasets if isinstance(dataset, dataset_type)]
        return [dataset for dataset in datasets if not roles or dataset.role in roles]

    def find_dataset[D: Dataset](self, dataset_type: type[D], role: Role) -> D | None:
        return next(iter(self.select_datasets(dataset_type, role)), None)

    def select_evaluation_sets[D: Dataset](self, dataset_type: type[D]) -> list[D]:
        """Return the test sets of `dataset_type` or, if there are none, such validation sets."""
        test_sets = self.select_datasets(dataset_type, "held-out", None)
        if test_sets and isinstance(self.pool, dataset_type):
            test_sets.append(self.pool)
        return test_sets or self.select_datasets(dataset_type, "validation")

    def find_feature_reference(self, dataset: Dataset) -> RowDataset | None:
        """Return the training set, else the validation set, else the first span of time."""
        candidates = self.select_datasets(RowDataset, "train", "validation")
        if self.settings.time is not None:
            candidates = self.select_datasets(RowDataset)
        return candidates[0] if candidates and candidates[0] is not dataset else None

    def find_performance_reference(self, dataset: Dataset) -> TracedDataset | None:
        """Return the validation set or else the first labelled test set, unless it is `dataset`."""
        candidates = self.select_datasets(TracedDataset, "validation", "held-out")
        reference = self.find_dataset(TracedDataset, "validation") or next(iter(candidates), None)
        is_in_pool = dataset is self.pool and reference is not None and reference.role == "held-out"
        return None if reference is dataset or is_in_pool else reference

    def pair_features(self, dataset: RowDataset) -> list[FeaturePair]:
        """Return the features of `dataset` with the reference's, or none without a reference."""
        if dataset not in self._pairs:
            reference = self.find_feature_reference(dataset)
            pairs = pair_features(reference.working_set, dataset.working_set) if reference else []
            # The month, say, differs between spans of time by definition.
            self._pairs[dataset] = [
                pair for pair in pairs if pair.name not in dataset.calendar_features
            ]
        return self._pairs[dataset]

    def draw_swept_rows(self, dataset: RowDataset) -> SweptRows:
        """Return the cached rows for sweeps. Raise `InputError` if the model has no sweep."""
        if dataset not in self._swept_rows:
            self._swept_rows[dataset] = draw_swept_rows(dataset)
        return self._swept_rows[dataset]

    @property
    def score_summaries(self) -> ScoreSummaries:
        assert self.summaries is not None
        return self.summaries

    def compute_alpha(self, n_datasets: int) -> float:
        """Return the significance level per dataset, with Bonferroni's correction."""
        return self.limits.significance / n_datasets

    def make_missing_rows_error(self, requirement: str) -> CheckNotApplicable:
        """Return the exception for a check that needs rows, if no dataset meets `requirement`."""
        if self.select_datasets(RowDataset):
            return CheckNotApplicable(Reason.MISSING_DATASET, f"This needs {requirement}.")
        sentence = "This needs the rows, which traces do not keep. A review has it."
        return CheckNotApplicable(Reason.NO_ROWS, sentence)


def find_worst(findings: Iterable[Finding]) -> Finding:
    return min(findings, key=lambda item: (STATUS_ORDER.index(item.status), -item.severity))


def make_figure(
    value: float, interval: Iterable[Any] | None = None, p_value: float | None = None
) -> dict[str, Any]:
    """Return an entry of `Finding.figures`: `value`, with its 95% interval and p-value or None."""
    return {
        "value": float(value),
        "interval": None if interval is None else [float(bound) for bound in interval],
        "p_value": None if p_value is None else float(p_value),
    }
