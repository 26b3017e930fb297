"""`smoke` and `probe`: the commands that send a few calls before a run."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import panelrun
from panelrun.cli.app import AsJson, StudyFile, print_json
from panelrun.cli.text import say
from panelrun.errors import StoppedError

if TYPE_CHECKING:
    from panelrun.planning.plan import CallPlan

Simulate = Annotated[bool, typer.Option("--simulate", help="Answer from the simulator, at no cost.")]
Scenario = Annotated[str | None, typer.Option(help="Which of the study's scenarios to simulate.")]
MaxUsd = Annotated[float | None, typer.Option(help="The most that this may cost; by default the study's cap.")]


def smoke(
    study: StudyFile,
    calls: Annotated[int, typer.Option(help="Trials for each model and distinct settings of each stage.")] = 2,
    whole: Annotated[bool, typer.Option("--whole", help="Show long prompts and replies in full.")] = False,
    max_usd: MaxUsd = None,
    simulate: Simulate = False,
    scenario: Scenario = None,
    as_json: AsJson = False,
) -> None:
    """Try a study with a few real calls. Shows their prompts, replies, parses and cost."""
    from panelrun.cli.smoke_view import smoke_lines

    start = None if as_json else _announce
    report = panelrun.smoke(study, calls=calls, max_usd=max_usd, simulate=simulate, scenario=scenario, on_start=start)
    print_json(report) if as_json else say(*smoke_lines(report, whole=whole))
    if report.stopped:
        raise StoppedError(report.stopped)


def probe(
    study: Annotated[
        Path, typer.Argument(metavar="STUDY", help="The study file, or a stored probe to read.", show_default=False)
    ],
    out: Annotated[str | None, typer.Option(metavar="DIR", help="By default, under probes/ beside the study.")] = None,
    attempts: Annotated[int, typer.Option(help="Rounds, each with one attempt at every candidate.")] = 6,
    every: Annotated[float | None, typer.Option(help="Seconds between rounds: 60, or 0 if simulated.")] = None,
    panel: Annotated[int | None, typer.Option(help="The panel's size; by default the stage's `first`.")] = None,
    stage: Annotated[str | None, typer.Option(help="Whose candidates to probe.")] = None,
    max_usd: MaxUsd = None,
    simulate: Simulate = False,
    scenario: Scenario = None,
    as_json: AsJson = False,
) -> None:
    """Find which models still answer. The same command resumes."""
    from panelrun.cli.probe_view import probe_lines, round_line

    if study.is_dir():
        report = panelrun.read_probe(study)
    else:
        report = panelrun.probe(
            study,
            out,
            attempts,
            every,
            panel,
            simulate,
            scenario,
            stage=stage,
            max_usd=max_usd,
            on_start=None if as_json else _announce,
            on_round=None if as_json else lambda so_far: say(round_line(so_far)),
        )
    print_json(report) if as_json else say("", *probe_lines(report))
    if report.stopped:
        raise StoppedError(f"{report.stopped}. The command that started this probe resumes it")


def _announce(calls: "CallPlan") -> None:
    from panelrun.cli.plan_view import call_plan_lines

    say(*call_plan_lines(calls))
