"""The pre-registration that people read, drawn from the lock alone."""

import io
import json
from collections.abc import Iterator

from ruamel.yaml import YAML

from panelrun.counts import plural
from panelrun.money import format_usd
from panelrun.report.blocks import Block, Document, ItemList, Paragraph, Preformatted, Section, Span
from panelrun.report.markdown import to_markdown
from panelrun.report.text import moment
from panelrun.study.changes import change_lines, deviations
from panelrun.study.defaults import stated_defaults
from panelrun.study.lock import LockEntry, StudyLock

_TITLE = "Pre-registration: "
HEADING = f"# {_TITLE}"
_PROOF = (
    "The hashes prove what was registered. The times are from the author's own clock: only an outside timestamp, such "
    "as a pushed commit or a registry's record, proves when."
)
_FILES = "Files are named with the SHA-256 of their content. Keys, rate limits and worker counts are not locked."
_DEFAULTS = (
    "The study leaves these unsaid, and they are locked with it. The lock also holds those that are off or empty."
)


def render_document(lock: StudyLock) -> str:
    first, *amendments = lock.entries
    opening = [f"Registered {moment(first.at)}, as lock {first.hash}.", *_known_runs(first)]
    if amendments:
        opening.append(f"It has {plural(len(amendments), 'amendment')}, at the end. The lock is now {lock.head.hash}.")
    blocks: list[Block] = [
        ItemList(opening),
        Paragraph(_PROOF),
        *(Section(key.title(), [Paragraph(first.design.get(key) or "")]) for key in ("description", "prediction")),
        Section("Plan", [ItemList([*first.summary, *_prices(first)]), *_lineage(first)]),
        Section("The locked design", [Paragraph(_FILES), Preformatted(_as_yaml(first.design))]),
        Section("The locked defaults", _defaults(first)),
        *(_amendment(number, entry, lock.entries[number - 1]) for number, entry in enumerate(amendments, 1)),
    ]
    return to_markdown(Document(f"{_TITLE}{first.design.get('title') or first.design['name']}", blocks))


def _amendment(number: int, entry: LockEntry, previous: LockEntry) -> Section:
    parts = ("trigger", "change", "rationale", "verification")
    blocks: list[Block] = [
        ItemList([f"Made {moment(entry.at)}, as lock {entry.hash}.", *_known_runs(entry), *_prices(entry)]),
        *(Paragraph([Span(f"{part.title()}.", "strong"), f" {getattr(entry.account, part)}"]) for part in parts),
        Paragraph("What differs, as computed:"),
        ItemList(change_lines(entry.changes) or ["nothing that is locked"]),
        *_lineage(entry),
        Section("The defaults from then on", _defaults(entry) if _defaults(entry) != _defaults(previous) else []),
    ]
    return Section(f"Amendment {number}: {entry.made}", blocks)


def _known_runs(entry: LockEntry) -> list[str]:
    known = [f"Known then: {run}." for run in entry.known_runs]
    return known or ["No run, smoke or other lock of this study was known then."]


def _prices(entry: LockEntry) -> Iterator[str]:
    for model, (price, source) in entry.prices.items():
        rates = f"{format_usd(price.input)} in and {format_usd(price.output)} out per million tokens"
        yield f"The price of {model} is fixed at {rates}, from {source}."


def _lineage(entry: LockEntry) -> Iterator[Block]:
    if parent := entry.parent:
        yield Paragraph(
            f"This study extends {parent.name}, lock {parent.lock_hash}. Its deviations from that registration:"
        )
        yield ItemList(change_lines(deviations(parent, entry.design)) or ["none"])


def _defaults(entry: LockEntry) -> list[Block]:
    lines = [
        f"{part or 'the study'}: "
        + ", ".join(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in options.items())
        for part, options in stated_defaults(entry.defaults).items()
    ]
    return [Paragraph(_DEFAULTS), Preformatted("\n".join(lines))] if lines else []


def _as_yaml(value: object) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.width = 110
    yaml.dump(value, text)
    return text.getvalue().rstrip("\n")
