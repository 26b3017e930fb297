"""Commands that read a run. They need no Redis and no provider."""

from pathlib import Path
from typing import Annotated

import typer

import panelrun
from panelrun.cli.app import AsJson, RunPlace, Trust, print_json
from panelrun.cli.text import say
from panelrun.counts import plural


def status(run: RunPlace, as_json: AsJson = False) -> None:
    """Show a run's progress and spend."""
    from panelrun.cli.progress_view import progress_lines

    progress = panelrun.status(run)
    print_json(progress) if as_json else say(*progress_lines(progress))


def show(
    run: RunPlace,
    call: Annotated[str | None, typer.Option(help="A call's id, or its start.")] = None,
    stage: Annotated[str | None, typer.Option(help="Only this stage's calls.")] = None,
    model: Annotated[str | None, typer.Option(help="A model's name in the study.")] = None,
    status: Annotated[str | None, typer.Option(help="Such as ok, unparseable, truncated or failed.")] = None,
    item: Annotated[str | None, typer.Option(help="An item's id.")] = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="The most calls to show.")] = 5,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Show calls with their exact requests and raw replies."""
    from panelrun.cli.call_view import call_lines

    calls = panelrun.show(run, call=call, stage=stage, model=model, status=status, item=item, limit=limit, trust=trust)
    if as_json:
        print_json(calls)
    else:
        say(*(line for shown in calls for line in call_lines(shown)), *["No call matches."] * (not calls))


def analyze(
    run: RunPlace,
    partial: Annotated[bool, typer.Option("--partial", help="Look at an unfinished run; this is logged.")] = False,
    study: Annotated[Path | None, typer.Option(metavar="FILE", help="Take up its parsers and analysis.")] = None,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Run the analysis again, from the run alone."""
    from panelrun.cli.results_view import results_lines

    results = panelrun.analyze(run, partial=partial, trust=trust, study=study)
    print_json(results) if as_json else say(*results_lines(results, f"{run.rstrip('/')}/report.html"))


def export(
    run: RunPlace,
    to: Annotated[Path, typer.Option(metavar="FILE", help="A .csv, .jsonl or .parquet file.", show_default=False)],
    stage: Annotated[str | None, typer.Option(help="A stage, or one of the study's tables.")] = None,
    trust: Trust = False,
) -> None:
    """Write a stage as a flat table. It has a row for each planned call."""
    say(f"Wrote {plural(panelrun.export(run, to, stage=stage, trust=trust), 'row')} to {to}")
