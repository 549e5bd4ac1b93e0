"""What a new worker process will find when it imports the main script again, as it does unless it is forked."""

import ast
import multiprocessing
import sys
import traceback
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

_REMEDY = (
    "Worker processes import the script again here, and would repeat that. Move the script's work, including the "
    'writing of data, under a line `if __name__ == "__main__":`'
)

_wrote_at: list[int] = []


def before_writing() -> None:
    """A script without a guard must not have each of its workers write the data again."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise RuntimeError(f"{_script()} writes data whenever it is imported; nothing was changed. {_REMEDY}")
    if (line := _running_line()) and line not in _wrote_at:
        _wrote_at.append(line)


def before_spawning() -> None:
    """Refuse in the parent, which would otherwise hear only that a worker has died, or wait for it for ever."""
    for line, action in [(_running_line(), "starts workers"), *((line, "writes data") for line in _wrote_at)]:
        if line and _surely_runs_on_import(line):
            raise RuntimeError(f"line {line} of {_script()} {action} whenever the script is imported. {_REMEDY}")


def workers_can_import(value: Any) -> bool:
    """Whether a worker will find this function or class under its name."""
    module, name = sys.modules.get(value.__module__), value.__qualname__
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if found is not value:
        return False
    if value.__module__ != "__main__":
        return True
    guarded = [inner for node in _statements() if _is_guard(node) for inner in _definitions(node)]
    return _script() is not None and name.partition(".")[0] not in guarded


def _script() -> str | None:
    """None if workers import none: in a notebook, with `python -c`, or for a package's `__main__.py`."""
    main = sys.modules["__main__"]
    module = getattr(getattr(main, "__spec__", None), "name", "")
    return None if module.rpartition(".")[2] == "__main__" else getattr(main, "__file__", None)


def _running_line() -> int | None:
    """The line of the script's top level that has led here."""
    script = vars(sys.modules["__main__"])
    stack = traceback.walk_stack(sys._getframe())
    return next(
        (line for frame, line in stack if frame.f_globals is script and frame.f_code.co_name == "<module>"), None
    )


def _surely_runs_on_import(line: int) -> bool:
    """Any `if` around the line may serve as a guard, and so may a test inside a function."""
    others = [node for node in _statements() if not isinstance(node, ast.If)]
    is_outside = any(node.lineno <= line <= (node.end_lineno or 0) for node in others)
    return is_outside and not any(map(_mentions_main, others))


@cache
def _statements() -> list[ast.stmt]:
    with suppress(OSError, SyntaxError, ValueError):
        return ast.parse(Path(script).read_bytes()).body if (script := _script()) else []
    return []


def _is_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and _mentions_main(node.test)


def _mentions_main(node: ast.AST) -> bool:
    return any(isinstance(inner, ast.Constant) and inner.value == "__main__" for inner in ast.walk(node))


def _definitions(node: ast.AST) -> list[str]:
    """The names that a statement gives, to functions and classes as well as by assignment."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return [node.id]
    return [name for child in ast.iter_child_nodes(node) for name in _definitions(child)]
