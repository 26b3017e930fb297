"""A worker that `run` has started for itself."""

import gc
import logging
import os
import sys

import msgspec

from panelrun.broker.jobs import ORDERS_VARIABLE, WorkerSettings
from panelrun.interpreter import own_the_process
from panelrun.logs import inherit_log_format

if __name__ == "__main__":
    own_the_process()
    sys.modules["httpx._main"] = None  # type: ignore[assignment]  # its optional command line would load rich and click
    from panelrun.workers.worker import serve

    inherit_log_format("worker: %(message)s", logging.ERROR)
    gc.freeze()  # what the imports made need never be scanned
    orders = msgspec.json.decode(os.environ[ORDERS_VARIABLE], type=WorkerSettings)
    serve(orders.redis_url, orders.allowances, orders.concurrency, only_run=orders.location)
