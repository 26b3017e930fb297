"""The pre-registration that people read, drawn from the lock alone."""

import io
import json
from pathlib import Path

from ruamel.yaml import YAML

from panelrun.registration.facts import describe_known_run
from panelrun.report.templating import markdown_environment
from panelrun.study.changes import change_lines, deviations
from panelrun.study.defaults import stated_defaults
from panelrun.study.lock import LockEntry, StudyLock

HEADING = "# Pre-registration: "


def render_document(lock: StudyLock) -> str:
    template = (Path(__file__).parent / "preregistration.md").read_text(encoding="utf-8")
    return (
        markdown_environment()
        .from_string(HEADING + template)
        .render(
            first=lock.entries[0],
            amendments=lock.entries[1:],
            head=lock.head,
            as_yaml=_as_yaml,
            default_lines=_default_lines,
            change_lines=change_lines,
            deviations=deviations,
            describe_known_run=describe_known_run,
        )
    )


def _default_lines(entry: LockEntry) -> str:
    return "\n".join(
        f"{part or 'the study'}: "
        + ", ".join(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in options.items())
        for part, options in stated_defaults(entry.defaults).items()
    )


def _as_yaml(value: object) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.width = 110
    yaml.dump(value, text)
    return text.getvalue().rstrip("\n")
