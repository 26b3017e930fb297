"""The HTML renderer: one file that runs no script and loads nothing. `templates/page.html` draws each block."""

import base64
import hashlib
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from panelrun.counts import plural
from panelrun.report.blocks import Document, spans
from panelrun.report.text import figure, shorten

TEMPLATES = Path(__file__).parent / "templates"
_ON_EVERY_PRINTED_PAGE = '@page { @top-right { content: "SIMULATED"; font: 600 8pt sans-serif; } }'


def to_html(document: Document) -> str:
    """The page's policy allows its one style sheet and nothing else."""
    style = (TEMPLATES / "style.css").read_text(encoding="utf-8")
    if "SIMULATED" in document.marks:
        style += _ON_EVERY_PRINTED_PAGE
    style_hash = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    page = html_environment().get_template("page.html")
    return page.render(document=document, spans=spans, style=Markup(style), style_hash=style_hash)


@cache
def html_environment() -> Environment:
    """Every value is escaped. The viewer's templates use it too."""
    environment = Environment(
        loader=FileSystemLoader(TEMPLATES),
        autoescape=True,
        optimized=False,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": figure, "plural": plural, "shorten": shorten}
    return environment
