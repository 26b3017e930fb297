"""Logs on standard error: plain lines, or one JSON object a line, each with a stable `event` name."""

import json
import logging
import os
from datetime import UTC, datetime
from enum import StrEnum

FORMAT_VARIABLE = "PANELRUN_LOG_FORMAT"


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "event": getattr(record, "event", "message"),
            "message": record.getMessage(),
            **getattr(record, "facts", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def start_logging(log_format: LogFormat, text_layout: str, level: int) -> None:
    """For a process of our own. The workers that it starts log in the same format."""
    os.environ[FORMAT_VARIABLE] = log_format
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if log_format == LogFormat.JSON else logging.Formatter(text_layout))
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING))
    logging.captureWarnings(True)
    logging.getLogger("panelrun").setLevel(level)


def inherit_log_format(text_layout: str, level: int) -> None:
    is_json = os.environ.get(FORMAT_VARIABLE) == LogFormat.JSON
    start_logging(LogFormat.JSON if is_json else LogFormat.TEXT, text_layout, level)
