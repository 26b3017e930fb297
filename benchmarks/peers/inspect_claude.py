"""A job for Claude, with Inspect's own caching. Usage: inspect_claude.py BASE_URL MODEL JOB OUT CONCURRENCY"""

import json
import sys
from pathlib import Path

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageSystem, ChatMessageUser, get_model

base_url, name, path, out, concurrency = sys.argv[1:]
job = json.loads(Path(path).read_text())
system = [ChatMessageSystem(content=job["system"])] if job["system"] else []
samples = [Sample([*system, ChatMessageUser(content=text)], id=at + 1) for at, text in enumerate(job["messages"])]
model = get_model(f"anthropic/{name}", base_url=base_url, api_key="none")
task = Task(dataset=samples, epochs=job["samples"])
(log,) = eval(task, model=model, max_tokens=64, max_connections=int(concurrency), log_dir=out, display="none")
replies = {sample.id: sample.output.completion for sample in log.samples or ()}
Path(out, "replies.json").write_text(json.dumps([replies[at + 1] for at in range(len(samples))]))
sys.exit(log.status != "success")
