"""The viewer's pages: a stage's calls, one call, and the report."""

import json
import re
import secrets
import threading
from base64 import b64encode
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

from jinja2 import FileSystemLoader

from panelrun.errors import InputError, PanelrunError, suggest
from panelrun.providers.wire import Attachment, ToolCall
from panelrun.readings import STATUSES
from panelrun.report import html
from panelrun.runs.calls import CallIndex, ShownCall
from panelrun.runs.run import Run
from panelrun.storage.run import REPORT_FILE
from panelrun.viewer.search import PAGE_ROWS, Query, StageSearch

TEMPLATES = Path(__file__).parent / "templates"
COLUMN = "is."  # an address asks for a column's value as is.COLUMN=VALUE
_NOTHING = "default-src 'none'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
POLICY = f"{_NOTHING}; style-src 'self'; form-action 'self'"
# The run may be a stranger's, and then so is its report.
REPORT_POLICY = f"{_NOTHING}; style-src 'unsafe-inline'; form-action 'none'; sandbox"
# Where the wire formats keep a request's system text, and its other messages.
SYSTEM_KEYS = ("system", "instructions", "systemInstruction")
MESSAGE_KEYS = ("messages", "input", "contents")
TEXT_KEYS = ("content", "parts", "text")
TOOL_KEYS = ("tool_calls", "function", "functionCall", "functionResponse", "response", "output")
ARGUMENT_KEYS = ("arguments", "input", "args")


@dataclass(frozen=True)
class Page:
    content: bytes
    kind: str = "text/html"
    status: HTTPStatus = HTTPStatus.OK
    policy: str = POLICY


class Site:
    def __init__(self, run: Run) -> None:
        self._run, self._study = run, run.study_as_data
        self._is_finished = run.finished_at is not None
        self._stack = ExitStack()
        self._searches: dict[str, StageSearch] = {}
        self._turns: CallIndex | None = None
        self._opening, self._indexing = threading.Lock(), threading.Lock()
        self._templates = html.html_environment().overlay(loader=FileSystemLoader(TEMPLATES))

    def close(self) -> None:
        with self._opening:
            self._stack.close()

    def prepare(self) -> None:
        """Raises what the first page would. The raw record is indexed while the reader looks at that page."""
        self._search(next(iter(self._study.stages)))

        def index() -> None:
            with suppress(OSError, PanelrunError):  # a call's page tries again, and says what is wrong
                self._indexed_turns()

        threading.Thread(target=index, daemon=True).start()

    def page(self, name: str, asked: dict[str, str]) -> Page:
        pages = {"": self._calls, "call": self._call, "report": self._report, "style.css": self._style}
        if name not in pages:
            return self._render("problem.html", HTTPStatus.NOT_FOUND, problem="There is no such page.")
        try:
            return pages[name](asked)
        except (PanelrunError, OSError) as error:
            status = HTTPStatus.BAD_REQUEST if isinstance(error, InputError) else HTTPStatus.INTERNAL_SERVER_ERROR
            return self._render("problem.html", status, problem=str(error))

    def _calls(self, asked: dict[str, str]) -> Page:
        stage = self._stage(asked)
        search, factors = self._search(stage), self._factors(stage)
        values = {key.removeprefix(COLUMN): value for key, value in asked.items() if key.startswith(COLUMN)}
        query = Query(asked.get("q", ""), values, max(_whole_number(asked, "page", "1"), 1))
        counts = search.count(query)
        total = sum(counts.values())
        rows = (
            search.page(query, ["trial", "item_id", "model", "sample", "status", "reason", *factors]) if total else []
        )
        return self._render(
            "calls.html",
            stage=stage,
            query=query,
            choices={"model": search.models, "status": STATUSES, **factors},
            factors=factors,
            counts=counts,
            total=total,
            first=(query.page - 1) * PAGE_ROWS + 1,
            rows=rows,
            changed=lambda changes: _address("./", asked | {"stage": stage, "page": None} | changes),
            around_words=lambda text: re.split(f"(?i)({re.escape(query.words)})", text) if query.words else [text],
        )

    def _call(self, asked: dict[str, str]) -> Page:
        stage, trial = self._stage(asked), _whole_number(asked, "trial", "")
        if (row := self._search(stage).row(trial)) is None:
            raise InputError(f"stage {stage} has no trial {trial}")
        # A run that is still collecting may have gone on since its table was made.
        calls = self._indexed_turns().turns(stage, trial)[: int(row["turns"]) - (row["status"] == "not_sent")]
        return self._render(
            "call.html",
            stage=stage,
            row=row,
            factors=self._factors(stage),
            turns=calls,
            sent_messages=sent_messages,
            label=lambda attachment, _: str(attachment),
            parent=self._study.stages[stage].parent,
            children=[name for name, other in self._study.stages.items() if other.parent == stage],
            clock=lambda at: f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S} UTC",
        )

    def _report(self, _: dict[str, str]) -> Page:
        return Page(self._run.output(REPORT_FILE), policy=REPORT_POLICY)

    def _style(self, _: dict[str, str]) -> Page:
        sheets = (html.TEMPLATES / "style.css", TEMPLATES / "viewer.css")
        return Page(b"\n".join(sheet.read_bytes() for sheet in sheets), "text/css")

    def _render(self, template: str, status: HTTPStatus = HTTPStatus.OK, **content: Any) -> Page:
        shared = {
            "manifest": self._run.stored.manifest,
            "is_finished": self._is_finished,
            "stages": list(self._study.stages),
            "stage": None,
            "address": _address,
            "column_prefix": COLUMN,
        }
        html = self._templates.get_template(template).render(shared | content)
        return Page(html.encode(errors="backslashreplace"), status=status)

    def _stage(self, asked: dict[str, str]) -> str:
        stages = self._study.stages
        if (stage := asked.get("stage", next(iter(stages)))) not in stages:
            raise InputError(f"no stage {stage!r}; {suggest(stage, stages)}")
        return stage

    def _factors(self, stage: str) -> dict[str, list[str]]:
        """Their levels, for the stage's own factors and its ancestors'; and for a judge, whose reply it read."""
        source = self._study.stages[stage].source
        return ({"parent_model": list(source.models)} if source else {}) | {
            factor: list(dict.fromkeys(condition[factor] for condition in each.conditions))
            for each in self._study.lineage(self._study.stages[stage])
            for factor in each.conditions[0]
        }

    def _search(self, stage: str) -> StageSearch:
        with self._opening:
            if stage not in self._searches:
                parquet = self._stack.enter_context(self._run.table_file(stage))
                self._searches[stage] = self._stack.enter_context(closing(StageSearch(parquet)))
                if not self._is_finished:
                    self._turns = None  # it may be older than this table
            return self._searches[stage]

    def _indexed_turns(self) -> CallIndex:
        with self._indexing:
            self._turns = turns = self._turns or self._run.call_index()
            return turns


def _address(page: str, asked: dict[str, Any]) -> str:
    return f"{page}?{urlencode({key: value for key, value in asked.items() if value is not None})}"


def _whole_number(asked: dict[str, str], name: str, default: str) -> int:
    text = asked.get(name, default)
    if not re.fullmatch(r"[0-9]{1,15}", text):
        raise InputError(f"{name} must be a whole number")
    return int(text)


class SentFile(NamedTuple):
    label: str
    address: str | None  # an image's. A PDF is never shown, since it can hold scripts.


def sent_messages(call: ShownCall) -> list[tuple[str, list[str | SentFile]]]:
    """Read from the stored bytes, so that the page shows what was sent and not what the study would send now."""
    files: dict[str, SentFile] = {}

    def mark(attachment: Attachment, content: bytes) -> str:
        address = f"data:{attachment.media_type};base64,{b64encode(content).decode()}"
        files[key := secrets.token_hex(16)] = SentFile(str(attachment), address if attachment.is_image else None)
        return key  # which no text can hold

    def parts(value: Any, is_text: bool = True) -> Iterator[str | SentFile]:
        if isinstance(value, dict) and is_text and (given := [value[key] for key in ARGUMENT_KEYS if key in value]):
            yield str(ToolCall(str(value.get("name")), given[0]))
        elif isinstance(value, dict):
            for key in sorted(value, key=lambda key: key != "images"):  # Ollama's go before their message's text
                yield from parts(value[key], is_text and key in (*TEXT_KEYS, *TOOL_KEYS))
        elif isinstance(value, list):
            for entry in value:
                yield from parts(entry, is_text)
        elif file := files.get(str(value)[-32:]):
            yield file
        elif is_text and value is not None:
            yield str(value)

    body = json.loads(call.outline(mark))
    messages = [("system", list(parts(body[key]))) for key in SYSTEM_KEYS if key in body]
    if body.get("tools"):
        messages.append(("tools", [json.dumps(body["tools"], ensure_ascii=False, indent=1)]))
    for key in MESSAGE_KEYS:
        turns = [{"role": "user", "content": body[key]}] if isinstance(body.get(key), str) else body.get(key, ())
        messages += [(each.get("role") or each["type"], list(parts(each))) for each in turns]
    return messages
