"""The same job in Inspect. Usage: inspect_task.py BASE_URL ITEMS OUT CONCURRENCY MAX_TOKENS SAMPLES"""

import sys

from inspect_ai import Task, eval
from inspect_ai.dataset import FieldSpec, csv_dataset
from inspect_ai.model import get_model
from inspect_ai.solver import generate

base_url, items, out = sys.argv[1:4]
concurrency, max_tokens, samples = map(int, sys.argv[4:])
task = Task(dataset=csv_dataset(items, FieldSpec(input="text", id="id")), solver=generate(), epochs=samples)
model = get_model("openai-api/lab/m0", base_url=base_url, api_key="none")
(log,) = eval(task, model=model, max_tokens=max_tokens, max_connections=concurrency, log_dir=out, display="none")
sys.exit(log.status != "success")
