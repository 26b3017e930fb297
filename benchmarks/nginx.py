"""A real nginx in front of the simulator, as a lab would put one in front of its model server."""

import shutil
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.lab import free_port, wait_for

PROGRAM = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
worker_rlimit_nofile 8192;
events {{ worker_connections 4096; }}
http {{
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    server {{
        listen 127.0.0.1:{port} backlog=4096;
        location / {{
            proxy_pass {upstream};
            proxy_read_timeout {milliseconds}ms;
        }}
    }}
}}
"""


@contextmanager
def nginx(upstream: str, timeout: float, folder: Path) -> Iterator[str]:
    """Gives its address. It answers 504, and hangs up on `upstream`, after `timeout` seconds of silence."""
    port = free_port()
    (folder / "nginx.conf").write_text(_CONFIG.format(port=port, upstream=upstream, milliseconds=round(timeout * 1000)))
    with subprocess.Popen([str(PROGRAM), "-p", folder, "-c", "nginx.conf", "-e", "nginx.log"]) as process:
        try:
            wait_for(lambda: _listens(port), seconds=10)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
