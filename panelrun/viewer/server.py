"""The viewer's server: who may see a page, and what a browser may do with it."""

import secrets
from contextlib import ExitStack, closing
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qsl

from panelrun.listening import listening
from panelrun.runs.run import Run
from panelrun.viewer.site import Page, Site

# Any other name means that a web site has pointed its own at this machine. The port may differ, through a tunnel.
OUR_NAMES = ("127.0.0.1", "localhost")
HEADERS = {
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Viewer(ExitStack):
    """Serves in the background until it is closed, or its `with` block or the program ends."""

    def __init__(self, run: Run, port: int) -> None:
        super().__init__()
        with ExitStack() as stack:
            site, token = stack.enter_context(closing(Site(run))), secrets.token_urlsafe(18)
            port = stack.enter_context(listening(OUR_NAMES[0], port, partial(Handler, site, token), "--port"))
            site.prepare()
            self.push(stack.pop_all())
        self.url = f"http://{OUR_NAMES[0]}:{port}/{token}/"  # holds a secret: whoever has it here can read the run

    def __repr__(self) -> str:
        return f"Viewer({self.url!r})"


class Handler(BaseHTTPRequestHandler):
    def __init__(self, site: Site, token: str, *connection: Any) -> None:
        self._site, self._token = site, token
        super().__init__(*connection)

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        token, slash, name = path.removeprefix("/").partition("/")
        is_ours = self.headers.get("Host", "").partition(":")[0] in OUR_NAMES
        if is_ours and slash and secrets.compare_digest(token.encode(), self._token.encode()):
            page = self._site.page(name, dict(parse_qsl(query)))
        else:
            page = Page(b"Use the whole address that `panelrun browse` printed.\n", "text/plain", HTTPStatus.FORBIDDEN)
        self.send_response(page.status)
        self.send_header("Content-Type", f"{page.kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(page.content)))
        self.send_header("Content-Security-Policy", page.policy)
        for header, value in HEADERS.items():
            self.send_header(header, value)
        self.end_headers()
        self.wfile.write(page.content)

    def log_message(self, format: str, *args: Any) -> None:
        """An address holds the token."""
