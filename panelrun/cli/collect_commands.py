"""Commands that send calls."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Annotated

import typer

import panelrun
from panelrun.cli.app import AsJson, StudyFile, print_json
from panelrun.cli.run_log import RunLog
from panelrun.cli.text import say
from panelrun.errors import PanelrunError, StoppedError
from panelrun.logs import FORMAT_VARIABLE, LogFormat, start_logging
from panelrun.scheduler.options import DEFAULT_CONCURRENCY, DEFAULT_LEASE_S

if TYPE_CHECKING:
    from panelrun.api.run import RunOutcome
    from panelrun.planning.plan import Plan
    from panelrun.runs.progress import Progress

Concurrency = Annotated[int, typer.Option(help="The most calls in flight in one worker.")]
MetricsPort = Annotated[int | None, typer.Option(metavar="PORT", help="Serve Prometheus metrics on this port.")]
MetricsHost = Annotated[str | None, typer.Option(metavar="HOST", help="Serve them here, and not on loopback.")]
Logs = Annotated[LogFormat, typer.Option(envvar=FORMAT_VARIABLE, help="json: a line on stderr for each event.")]


def _redis_option(text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option("--redis", metavar="URL", envvar="PANELRUN_REDIS", help=text)
    return option


def run(
    study: StudyFile,
    out: Annotated[str, typer.Option(metavar="RUN", help="A folder or s3:// address.", show_default=False)],
    max_usd: Annotated[float | None, typer.Option(help="Replace the cap; this is logged in the run.")] = None,
    allow_partial: Annotated[bool, typer.Option("--allow-partial", help="Accept a cap below the estimate.")] = False,
    simulate: Annotated[bool, typer.Option("--simulate", help="Answer from the simulator, at no cost.")] = False,
    scenario: Annotated[str | None, typer.Option(help="Which of the study's scenarios to simulate.")] = None,
    simulator_host: Annotated[
        str | None, typer.Option(metavar="HOST", help="This machine's name, for simulating with workers elsewhere.")
    ] = None,
    redis: Annotated[str | None, _redis_option("Use this Redis in place of a private one.")] = None,
    workers: Annotated[int, typer.Option(help="Workers to start here; 0 only schedules.")] = 1,
    concurrency: Concurrency = DEFAULT_CONCURRENCY,
    lease: Annotated[float, typer.Option(help="Seconds of silence after which a worker is dead.")] = DEFAULT_LEASE_S,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Send again what never had a reply.")] = False,
    accept_outage: Annotated[
        bool, typer.Option("--accept-outage", help="Record a dead endpoint's calls as failed, and finish.")
    ] = False,
    keep_going: Annotated[bool, typer.Option("--keep-going", help="Send every call, whatever the floors.")] = False,
    no_pause: Annotated[bool, typer.Option("--no-pause", help="Stop only once a floor is certain to fail.")] = False,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = None,
    log_format: Logs = LogFormat.TEXT,
    as_json: AsJson = False,
) -> None:
    """Collect a study's calls, then analyse them. The same command resumes."""
    is_logged = log_format == LogFormat.JSON
    narrator = RunLog(simulate) if is_logged else None if as_json else _Terminal(simulate)
    with _logging(log_format, "%(message)s", logging.INFO if is_logged else logging.WARNING):
        try:
            outcome = panelrun.run(
                study,
                out,
                on_plan=narrator.planned if narrator else None,
                on_progress=narrator.progressed if narrator else None,
                max_usd=max_usd,
                allow_partial=allow_partial,
                simulate=simulate,
                scenario=scenario,
                simulator_host=simulator_host,
                redis=redis,
                workers=workers,
                concurrency=concurrency,
                lease=lease,
                retry_failed=retry_failed,
                accept_outage=accept_outage,
                keep_going=keep_going,
                pause=not no_pause,
                metrics_port=metrics_port,
                metrics_host=metrics_host,
            )
        except KeyboardInterrupt:
            raise StoppedError("interrupted; the same command resumes") from None
        finally:
            if isinstance(narrator, _Terminal):
                narrator.display.close()
        if narrator:
            narrator.ended(outcome)
        if as_json:
            print_json(outcome)
        if not outcome.finished:
            raise StoppedError("the run is not finished; nothing stored is lost, and the same command resumes it")


def worker(
    redis: Annotated[str, _redis_option("The Redis that schedulers post their runs on.")],
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="VARIABLE=ADDRESS", help="Let this key go to an address that is not its vendor's."),
    ] = None,
    concurrency: Concurrency = DEFAULT_CONCURRENCY,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = None,
    log_format: Logs = LogFormat.TEXT,
) -> None:
    """Serve any run on a Redis, until Ctrl-C."""
    with _logging(log_format, "%(asctime)s %(message)s", logging.INFO):
        panelrun.worker(
            redis, allow=allow or (), concurrency=concurrency, metrics_port=metrics_port, metrics_host=metrics_host
        )


class _Terminal:
    """Tells a person what `RunLog` tells a machine."""

    def __init__(self, simulate: bool) -> None:
        from panelrun.cli.progress_view import Display

        self.display = Display()
        self._simulate = simulate

    def planned(self, plan: "Plan") -> None:
        from panelrun.cli.plan_view import headline, key_lines

        notes = ["SIMULATED: no provider is called and no key is read"] if self._simulate else key_lines(plan)
        say(headline(plan), *notes)

    def progressed(self, progress: "Progress") -> None:
        if progress.state == "running":
            # The disk that holds a log can fill up. Calls in flight must still land.
            with suppress(OSError):
                self.display(progress)

    def ended(self, outcome: "RunOutcome") -> None:
        from panelrun.cli.progress_view import progress_lines

        say("", *progress_lines(outcome.progress))
        if outcome.results and outcome.report:
            from panelrun.cli.results_view import results_lines

            say("", *results_lines(outcome.results, outcome.report))


@contextmanager
def _logging(log_format: LogFormat, text_layout: str, level: int) -> Iterator[None]:
    start_logging(log_format, text_layout, level)
    try:
        yield
    except Exception as error:
        if log_format == LogFormat.TEXT:
            raise
        status = error.exit_status if isinstance(error, PanelrunError) else 1
        extra = {"event": "command_failed", "facts": {"exit_status": status}}
        logging.getLogger("panelrun").error("%s", error, exc_info=not isinstance(error, PanelrunError), extra=extra)
        raise typer.Exit(status) from None
