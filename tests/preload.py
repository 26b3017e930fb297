"""What `tests.forked` loads once, for all the commands that it starts."""

import gc
from importlib import import_module

from panelrun.report.html import html_environment
from panelrun.study.schema import StudySpec

for name in ("cli.main", "api.run", "planning.plan", "scheduler.collecting", "registration.results", "workers.worker"):
    import_module(f"panelrun.{name}")
StudySpec.model_rebuild()
for name in ("page.html", "plots.html"):
    html_environment().get_template(name)
gc.freeze()
