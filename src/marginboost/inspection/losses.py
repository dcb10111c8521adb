"""The loss that the checks evaluate, which does not depend on the scale of the margins."""

from marginboost.tracking.conventions import Baseline, compute_cutoff_costs
from marginboost.tracking.metrics import Loss, compute_class_weighted_loss
from marginboost.tracking.trace import Trace


def compute_loss_curve(trace: Trace) -> Loss:
    """Return each round's log loss or, for a voting model, its cost, with class weights."""
    return compute_class_weighted_loss(trace, trace.model.is_real_log_odds)


def compute_baseline_loss(trace: Trace) -> float:
    """Return the same loss for the best constant prediction."""
    totals = trace.class_totals * trace.model.compute_class_factors(trace.class_totals)
    baseline = Baseline.from_class_totals(totals, compute_cutoff_costs(trace.cutoff, len(totals)))
    return baseline.log_loss if trace.model.is_real_log_odds else baseline.cost
