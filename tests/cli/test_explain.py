"""`explain` on the tutorials' worked examples."""

import subprocess
import sys

import pytest

from marginboost.cli.number_parsing import parse_lists


def get_lines(result):
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


def test_votes_give_scores_margins_and_bound(run):
    votes = "--votes '1,1,-1; -1,1,-1' --votes '+1 -1 -1' --votes 1,1,-1"
    lines = get_lines(run(f"explain --weights 0.5,0.7,0.4 {votes} --labels 1,-1,1,-1"))
    assert "2 -0.5 +0.7 -0.4 -0.2000 -1" in lines
    assert "2 0.2000 0.1250 0.8187 no no" in lines
    assert "4 -0.8000 -0.5000 2.2255 yes yes" in lines
    assert "Bound: error 0.5000 <= loss 1.3289, which says nothing: the loss is 1 or more" in lines


def test_raw_margins_are_rounded_only_for_output(run):
    lines = get_lines(run("explain --raw -0.3,0.4,1.2 --digits 9"))
    assert "Exponential loss = 2.321373066/3 = 0.773791022" in lines
    assert "Bound: error 0.333333333 <= loss 0.773791022" in lines


def test_normalized_margins_have_no_loss_without_the_total_weight(run):
    lines = get_lines(run("explain --normalized '(-0.4, 0.02, 0.08, 0.30, 0.70)'"))
    assert "Tail at 0.1 = 1/5 errors + 2/5 near the boundary = 3/5 = 0.6000" in lines
    assert "The loss needs raw margins: give --total-weight." in lines


def test_step_reports_rows_that_enter_and_leave_the_tail(run):
    base_command = "explain --normalized -1,-1/3,1/3,1/3,1,1 --total-weight 3 --threshold 0.4"
    lines = get_lines(run(f"{base_command} --step-weight 1 --step 1,1,1,1,1,1"))
    assert "2 +1 0.0000 0.0000 1.0000 yes yes" in lines
    assert "Tail at 0.4 = 2/6 errors + 0/6 near the boundary = 2/6 = 0.3333" in lines
    assert "Entered tail 0.4: no row. Left it: rows 3, 4." in lines


def test_step_reports_the_crossing_window(run):
    command = "explain --normalized .05,.6,.35 --total-weight 9 --step-weight 1 --threshold .3"
    assert "Only margins in [0.1000, 0.5000] could cross 0.3: row 3." in get_lines(run(command))


@pytest.mark.parametrize(
    ("ties", "error"), [("error", "1/1 = 1.0000"), ("correct", "0/1 = 0.0000")]
)
def test_tie_is_detected_despite_rounding_error(run, ties, error):
    command = f"explain --weights 0.1,0.2,0.3 --votes 1,1,-1 --labels 1 --ties {ties}"
    assert f"Error = {error}" in get_lines(run(command))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "Give one of"),
        ("--raw 1 --normalized 1", "Give one of"),
        ("--raw 1,1/0", "'1/0'"),
        ("--raw '0,5 0,7'", "'5 0'"),
        ("--normalized 2", "from -1 to 1"),
        ("--weights 1,2 --votes 1 --labels 1", "Row 1 has 1 votes"),
        ("--weights 1 --votes 1 --labels 0", "+1 or -1"),
        ("--weights -1 --votes 1 --labels 1", "not negative"),
        ("--raw '0,5; 0,7'", "one number or two"),
        ("--weights 1 --votes 1", "give --labels"),
        ("--labels 1", "give --weights and --votes"),
        ("--weights 1 --votes 1 --labels 1 --total-weight 1", "Leave out --total-weight"),
        ("--rows 10 --errors 2", "give --near-boundary"),
        ("--rows 3 --errors 2 --near-boundary 2", "more than --rows 3"),
        ("--rows 3 --errors 0.5 --near-boundary 2", "must be an integer"),
        ("--raw 1 --raw 2 --step-weight 1", "one set of margins"),
        ("--step-share 0.1 --step 1", "needs the margins"),
        ("--raw 1 --step 1", "--step-weight"),
        ("--normalized 1 --step-weight 1", "--total-weight"),
    ],
)
def test_invalid_options_are_rejected(run_failing, options, message):
    assert message in run_failing(f"explain {options}")


@pytest.mark.parametrize(
    ("arguments", "deferred_modules"),
    [("--help", {"numpy"}), ("explain --raw 1", {"numba", "sklearn", "pandas", "pyarrow"})],
)
def test_help_and_explain_defer_slow_imports(arguments, deferred_modules):
    command = [sys.executable, "-X", "importtime", "-m", "marginboost", *arguments.split()]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported_modules = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
    assert "typer" in imported_modules
    assert not imported_modules & deferred_modules


def test_step_share_needs_no_total_weight(run):
    output = run(
        "explain --normalized 0.1,0.2 --threshold 0.25 --step-share 0.05 --step 1,1"
    ).stdout
    assert "more than 2 lambda = 0.1000" in output
    assert "[0.1500, 0.3500] could cross 0.25: row 2." in output
    assert "0.2400" in output


@pytest.mark.parametrize(
    "text",
    [
        r"\((-0.3,0.4,1.2)\)",
        r"$\left(-0.3,\,0.4,\,1.2\right)$.",
        "\N{EN DASH}0.3, 0.4, 1.2.",
        "\N{MINUS SIGN} 0.3, 0.4, and 1.2",
        "-0.3\t0.4\t1.2\r\n",
        "-0.3\n0.4\n1.2",
        "-0.3; 0.4; 1.2",
        "[-0.3, 0.4,\n 1.2]",
        r"\{-\frac{3}{10}, \tfrac25, 6 / 5\}",
        r"m_1=-0.3, m_{2,4} = 0.4, m_3=1.2",
    ],
)
def test_pasted_margin_formats_are_parsed(run, text):
    assert "Bound: error 0.3333 <= loss 0.7738" in get_lines(run(f"explain --raw '{text}'"))


@pytest.mark.parametrize(
    "votes",
    [
        "(+1,-1,+1), (-1,+1,-1)",
        r"\((+1,-1,+1)\) and \((-1,+1,-1)\).",
        "+1\t-1\t+1\n-1\t+1\t-1",
        "+1-1+1\n-1+1-1",
        "[[1, -1, 1], [-1, 1, -1]]",
        r"+1 & -1 & +1 \\ -1 & +1 & -1",
    ],
)
def test_pasted_vote_formats_are_parsed(run, votes):
    weights = r"\(\alpha_1=0.3\), \(\alpha_2=0.8\), and \(\alpha_3=0.4\)"
    lines = get_lines(run(f"explain --weights '{weights}' --votes '{votes}' --labels +1,-1"))
    assert "Exponential loss = 2.2103/2 = 1.1052" in lines


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--raw -0.5,0.3,1.4", "Bound: error 0.3333 <= loss 0.8787"),
        ("--raw 0.2,0.7,-0.4,1.1", "Bound: error 0.2500 <= loss 0.7850"),
        ("--raw 0.45,-0.30,1.05 --total-weight A=1.5", "2 -0.3000 -0.2000 1.3499 yes yes"),
        ("--raw 1,0.2,0.5,1,2 --raw -1,0.2,0.5,1,2", "exponential loss 0.4593 0.9294 +0.4701"),
        ("--raw .1,.2,.3,.4,.5 --raw -.1,.2,.3,.4,.5", "exponential loss 0.7482 0.7883 +0.0401"),
        ("--raw .1,.2,.3,.4,.5 --raw -.1,.2,.3,.4,.5", "error 0.0000 0.2000 +0.2000"),
        (
            "--normalized '(-0.4,0.02,0.08,0.30,0.70) and (-0.8,0.20,0.25,0.50,0.80)'",
            "tail 0.1 0.6000 0.2000 -0.4000",
        ),
        (
            "--normalized -0.2,0,0.05,0.4 --threshold '\\eta=0.10'",
            "Tail at 0.1 = 2/4 errors + 1/4 near the boundary = 3/4 = 0.7500",
        ),
        (
            "--normalized -1,-1/3,1/3,1/3,1,1 --total-weight 3 --threshold .4 "
            "--step-weight 1 --step +1",
            "Entered tail 0.4: no row. Left it: rows 3, 4.",
        ),
        (
            "--step-share 0.05 --threshold 0.25",
            "Only margins in [0.1500, 0.3500] could cross 0.25.",
        ),
        (
            "--total-weight 9 --step-weight 1 --threshold 0.3",
            "Only margins in [0.1000, 0.5000] could cross 0.3.",
        ),
        (
            "--rows 10 --errors 2,1 --near-boundary 2,1 --threshold .2",
            "tail 0.2 0.4000 0.2000 -0.2000",
        ),
        (
            "--rows 10 --errors 1 --near-boundary 2,4 --threshold .2",
            "From set 1 to set 2, the error is unchanged and the tail 0.2 rises.",
        ),
    ],
)
def test_tutorial_exercise(run, options, expected):
    assert expected in get_lines(run(f"explain {options}"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [("(1,-1);(1,1)", [[1, -1], [1, 1]]), ("½, -¼", [[0.5, -0.25]])],
)
def test_parse_lists_reads_bracketed_lists_and_fraction_characters(text, expected):
    assert parse_lists([text], "--votes") == expected
