"""Shard real text that every machine has: each function of Python's standard library becomes a record of bytes."""

import ast
import sys
import sysconfig
import tokenize
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import streambatch as sb

LONGEST = 4096


def functions(path: Path) -> Iterator[bytes]:
    with tokenize.open(path) as file:
        lines = file.readlines()
    for statement in ast.parse("".join(lines)).body:
        for node in statement.body if isinstance(statement, ast.ClassDef) else [statement]:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                yield "".join(lines[node.lineno - 1 : node.end_lineno]).encode()


def main(output: str) -> None:
    with sb.ShardWriter(output, shard_size="4MB", block_size="256KB") as writer:
        for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
            for source in functions(path):
                if len(source) <= LONGEST:
                    writer.write({"module": path.stem, "tokens": np.frombuffer(source, np.uint8)})


if __name__ == "__main__":
    main(sys.argv[1])
