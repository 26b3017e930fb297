"""Three studies whose prompts share much, some or nothing, and the least that each can cost with Anthropic's cache."""

import csv
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.workload import statements
from panelrun.simulator.config import Price
from panelrun.simulator.exchange import CHARACTERS_PER_TOKEN

MODEL, PRICE = "claude-sonnet-4-6", Price(3, 15, 0.3, 3.75)
AT_ONCE, OUTPUT_TOKENS, TURN_TOKENS = 40, 20, 3
QUESTIONS = ("Who wrote it?", "When was it written?", "What is its main claim?", "Is that claim supported?")


class Job(NamedTuple):
    """In a form that any client can be given: each row is one user's message, after the system's if there is one."""

    title: str
    system: str | None
    rows: list[dict[str, str]]
    template: str  # for `str.format`
    samples: int
    entries: int  # the fewest prefixes that have to be written
    shared_tokens: int  # in each

    @property
    def calls(self) -> int:
        return len(self.rows) * self.samples

    def least_usd(self, input_tokens: int, output_tokens: int) -> float:
        """Each entry is written once, and read by every other call that has it."""
        entry = self.shared_tokens and self.shared_tokens + TURN_TOKENS
        written, read = (entry * calls for calls in (self.entries, self.calls - self.entries))
        cached = written * (PRICE.cache_write or 0) + read * (PRICE.cache_read or 0)
        return (cached + (input_tokens - written - read) * PRICE.input + output_tokens * PRICE.output) / 1e6


def texts(count: int, tokens: int) -> list[str]:
    return list(statements(count, tokens * CHARACTERS_PER_TOKEN))


def rubric(answers: int = 400) -> Job:
    rows = [{"answer": text} for text in texts(answers, 300)]
    return Job(
        f"A 2,500-token rubric, {answers} answers of 300 tokens", texts(1, 2500)[0], rows, "{answer}", 1, 1, 2500
    )


def documents(count: int = 40, tokens: int = 3000) -> Job:
    rows = [{"document": text, "question": question} for text in texts(count, tokens) for question in QUESTIONS]
    title = f"{count} documents of {tokens:,} tokens × 4 questions × 3 samples"
    return Job(title, None, rows, "{document}\n\n{question}", 3, count, tokens)


def unshared(count: int = 200) -> Job:
    rows = [{"text": text} for text in texts(count, 1500)]
    return Job(f"{count} prompts of 1,500 tokens with nothing shared", None, rows, "{text}", 1, 0, 0)


JOBS: dict[str, Callable[[], Job]] = {"rubric": rubric, "documents": documents, "unshared": unshared}


def write_job(
    folder: Path, job: Job, endpoint: dict[str, Any], stage: dict[str, Any] | None = None, **rest: Any
) -> Path:
    """As a study, and as job.json for a peer. `endpoint` needs the address."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "items.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, list(job.rows[0]))
        table.writeheader()
        table.writerows(job.rows)
    prompt = {"user": job.template.format(**{name: f"{{{{ item.{name} }}}}" for name in job.rows[0]})}
    prompt |= {"system": job.system} if job.system else {}
    study = {
        "format": 1,
        "name": "caching",
        "budget": {"max_usd": 100},
        "endpoints": {"lab": {"preset": "anthropic", "limits": {"concurrency": AT_ONCE}, **endpoint}},
        "models": {"judge": {"endpoint": "lab", "id": MODEL, "price": {"input": PRICE.input, "output": PRICE.output}}},
        "settings": {"max_tokens": 64},
        "stages": {"ask": {"items": "items.csv", "samples": job.samples, "prompt": prompt, **(stage or {})}},
        **rest,
    }
    (folder / "study.yaml").write_text(json.dumps(study))
    messages = [job.template.format(**row) for row in job.rows]
    (folder / "job.json").write_text(json.dumps({"system": job.system, "messages": messages, "samples": job.samples}))
    return folder / "study.yaml"
