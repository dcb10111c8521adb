"""Rendering of a `Review` as one self-contained HTML page, or as its first screen."""

from functools import cache
from typing import TYPE_CHECKING, Any

import jinja2
from markupsafe import Markup

from marginboost.plotting import style
from marginboost.plotting.charts import Chart
from marginboost.reporting import margin_data, margin_exhibits, sections
from marginboost.reporting.feature_exhibits import show_effects
from marginboost.reporting.gauges import GaugeTable
from marginboost.reporting.svg import render_chart
from marginboost.tracking import tables
from marginboost.utils import formatting
from marginboost.utils.text_table import TextTable, escape_unprintable

if TYPE_CHECKING:  # `Review.save` imports this module.
    from marginboost.inspection.review import Review

_MAX_EFFECT_CHARTS = 6
_MAX_EFFECT_ROWS = 50
# The chart by period that shows a cause best. For the others it is the AUC.
_PERIOD_METRICS = {
    "prior_shift": "rate",
    "miscalibration": "rate",
    "covariate_shift": "psi",
    "data_error": "psi",
}


def render_page(review: Review, suspects: TextTable | None = None) -> str:
    """Render the first screen, the evidence, any `suspects`, the appendix and the record."""
    variables = _prepare_first_screen(review)
    panels, summary = variables["panels"], variables["summary"]
    if panels:
        first_trace = panels[0].trace
        variables |= {
            "data": margin_data.build_script_data(panels, summary),
            "definitions": margin_data.describe_conventions(panels),
            "has_auc": first_trace.has_auc and first_trace.class_totals.all(),
        }
    if review.effects is not None:
        variables["effect_exhibits"] = show_effects(review.effects, _MAX_EFFECT_CHARTS)
        variables["effect_grid"] = tables.build_effect_grid(review.effects, _MAX_EFFECT_ROWS)
    traces = list(review.traces.values())
    return (
        _load_environment()
        .get_template("report.html")
        .render(
            variables,
            is_page=True,
            status_grid=sections.build_status_grid(review),
            caveats=tables.collect_caveats(traces) or review.record["model"]["cautions"],
            opacities=style.ZONE_OPACITIES,
            suspects=suspects,
        )
    )


def render_first_screen(review: Review) -> str:
    """Render a fragment for a notebook. Its styles apply only within it, and it has no links."""
    template = _load_environment().get_template("notebook.html")
    return template.render(_prepare_first_screen(review), is_page=False)


def _prepare_first_screen(review: Review) -> dict[str, Any]:
    """Return the template variables of the first screen, which the rest of the page shares."""
    overview, summary = review.summarize(), review.summarize_margins()
    by_check = sections.build_sections(review, overview.sample)
    cause_checks = sections.find_evidence(review, by_check)
    failures = [check.name for check in overview.alarms if check.status == "fail"]
    lead_checks = [*cause_checks[:1], *failures, "calibration", "drift", "skill"]
    lead_exhibits = [sections.select_lead_exhibit(by_check, lead_checks)]
    period_charts = review.build_period_charts()
    metric = _PERIOD_METRICS.get(review.causes[0].code if review.causes else "", "auc")
    lead_exhibits.append(period_charts.get(metric) or next(iter(period_charts.values()), None))

    panels = margin_data.build_panels(summary) if summary else []
    margin_charts = []
    if summary:
        datasets, colors = summary.datasets, [panel.colour for panel in panels]
        rounds = [cause.figures["round"] for cause in review.causes if cause.code == "overfitting"]
        margin_charts = [
            margin_exhibits.show_low_margins(datasets, colors, next(iter(rounds), None))
        ]
        last_round = min(item.trace.deployed_round for item in datasets)
        margin_charts += margin_exhibits.show_distributions(datasets, colors, [*rounds, last_round])
    lead_exhibits += margin_charts[:1]
    lead_exhibits += show_effects(review.effects, 1) if review.effects else []
    traces = list(review.traces.values())
    return {
        "review": review,
        "record": review.record,
        "subject": tables.describe_models(traces) or review.record["model"]["kind"],
        "overview": overview,
        "summary": summary,
        "sections": by_check,
        "cause_checks": cause_checks,
        "lead_exhibits": list(filter(None, lead_exhibits))[:2],
        "period_charts": period_charts,
        "margin_charts": margin_charts,
        "panels": panels,
    }


@cache
def _load_environment() -> jinja2.Environment:
    """Return an environment with autoescaping, strict variables and compact, NaN-free JSON."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("marginboost.reporting", "assets"),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else escape_unprintable(value),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.globals |= {
        "tables": tables,
        "formatting": formatting,
        "render_chart": render_chart,
    }
    environment.tests["chart"] = lambda value: isinstance(value, Chart)
    environment.tests["gauge_table"] = lambda value: isinstance(value, GaugeTable)
    return environment
