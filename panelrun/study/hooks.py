"""The study's Python functions. They run from the study's own bytes, so what was hashed is what runs."""

import hashlib
import symtable
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

from panelrun.errors import InputError, suggest
from panelrun.study.base import Hook


def check_hook(hook: Hook, source: bytes) -> None:
    """What can be known without running it."""
    try:
        compile(source, hook.file, "exec", dont_inherit=True)
        symbols = symtable.symtable(source, hook.file, "exec").get_symbols()  # type: ignore[arg-type]
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        place = f"{hook.file}, line {getattr(error, 'lineno', None) or 1}"
        raise InputError(f"{place}: not valid Python: {getattr(error, 'msg', error)}") from None
    defined = [symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()]
    if hook.function not in defined:
        raise InputError(f"{hook.file} has no function {hook.function!r}; {suggest(hook.function, defined)}")


class Hooks:
    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._files = files
        self._modules: dict[str, types.ModuleType] = {}
        self.is_allowed = True

    def check_allowed(self) -> None:
        if not self.is_allowed:
            raise RuntimeError("this study was opened only to be read; `Run.study` is the one whose code may run")

    def function(self, reference: str) -> Callable[..., Any]:
        self.check_allowed()
        hook = Hook(reference)
        if hook.file not in self._modules:
            self._modules[hook.file] = _execute(hook.file, self._files[hook.file])
        function: object = getattr(self._modules[hook.file], hook.function, None)
        if not callable(function):
            raise InputError(f"{hook.file}: {hook.function!r} is not a function")
        return function


def _execute(file: str, source: bytes) -> types.ModuleType:
    module = types.ModuleType(f"_panelrun_hook_{hashlib.sha256(source).hexdigest()[:16]}")
    sys.modules[module.__name__] = module  # dataclasses look their module up there
    try:
        exec(compile(source, file, "exec", dont_inherit=True), module.__dict__)
    except (Exception, SystemExit) as error:
        del sys.modules[module.__name__]
        hint = "; a hook may import installed packages, not files beside it" if isinstance(error, ImportError) else ""
        raise InputError(f"{describe_failure(error, file)}{hint}") from None
    return module


def describe_failure(error: BaseException, file: str) -> str:
    """The exception, at the last line of the hook's file that it passed through."""
    from traceback import walk_tb

    lines = [line for frame, line in walk_tb(error.__traceback__) if frame.f_code.co_filename == file]
    return f"{file}{f', line {lines[-1]}' if lines else ''}: {type(error).__name__}: {error}"
