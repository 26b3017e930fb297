"""Starts a panelrun command by forking a process that has loaded panelrun already, which halves a short run's CPU.

The command still has a process of its own, to signal or kill. Cold starts are tested by the docs' commands, the
packaging tests, and every test that gives `Lab.start` an option.
"""

import multiprocessing
import os
import subprocess
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preload"])


class ForkedCommand:
    """What the tests use of `subprocess.Popen`."""

    def __init__(self, arguments, log, cwd):
        self._arguments = arguments
        self._process = _CONTEXT.Process(target=_run, args=(arguments, log, cwd, dict(os.environ)))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self._arguments, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self._process.kill()


def _run(arguments, log, cwd, environment):
    from panelrun.cli.main import main

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    with open(log, "ab") as output, open(os.devnull) as nothing:
        for file, descriptor in ((nothing, 0), (output, 1), (output, 2)):
            os.dup2(file.fileno(), descriptor)
    sys.argv[1:] = arguments
    main()
