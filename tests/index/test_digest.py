import functools
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from support.sources import put

from streambatch.index.digest import function_digest

MODULE = """
import functools, re, threading

LIMIT, STOP, PATTERN, LOCK = 10, {"a", "the", "of", "in"}, re.compile("[a-z]+"), threading.Lock()

class Tokenizer:
    def __init__(self):
        self.itself, self.scale = self, 2

    @staticmethod
    def encode(text):
        return [word for word in PATTERN.findall(text) if word not in STOP]

TOKENIZER = Tokenizer()

@functools.cache
def capped(count):
    return capped(count - 1) if count > LIMIT else count

def count(record, extra=0):
    with LOCK:
        return capped(len(TOKENIZER.encode(record["text"]))) + extra
"""


def digest_of(text):
    namespace = {"__name__": "__main__"}
    exec(text, namespace)
    return function_digest(namespace["count"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("10", "11"),
        ('"of"', '"on"'),
        ("a-z", "a-y"),
        ("self, 2", "self, 3"),
        ("not in", "in"),
        ("- 1", "- 2"),
        ("=0", "=1"),
    ],
)
def test_the_digest_follows_whatever_the_function_refers_to(old, new):
    assert digest_of(MODULE) == digest_of("# a comment\n" + MODULE) != digest_of(MODULE.replace(old, new))


def test_the_digest_follows_partials_closures_and_methods():
    def digests(n):
        functions = functools.partial(max, n), lambda record: n, re.compile("a" * n).findall, np.arange(n).dot
        return [function_digest(function) for function in functions]

    assert digests(1) == digests(1) and not set(digests(1)) & set(digests(2))


def test_the_digest_of_a_tensor_follows_its_values():
    import torch

    tensors = [torch.tensor([value], dtype=torch.bfloat16) for value in (1, 1, 2)]
    first, equal, other = (function_digest(functools.partial(max, tensor)) for tensor in tensors)
    assert first == equal != other


def test_the_digest_follows_a_helper_inside_a_package(tmp_path, monkeypatch):
    put(tmp_path / "my_package" / "text.py", b"CAP = 1\ndef helper(record): return CAP")
    monkeypatch.syspath_prepend(tmp_path)
    program = "import my_package.text\ndef count(record): return my_package.text.helper(record)"
    before = digest_of(program)
    sys.modules["my_package.text"].CAP = 2
    assert digest_of(program) != before


def test_the_digest_is_the_same_in_another_process():
    program = f"{MODULE}\nfrom streambatch.index.digest import function_digest\nprint(function_digest(count))"
    output = subprocess.check_output([sys.executable, "-c", program], env={**os.environ, "PYTHONHASHSEED": "5"})
    assert output.decode().strip() == digest_of(MODULE)


LIBRARY = b"""
import os
_HANDLE, LIMIT = os.urandom(8), 10
_LETTERS = "abcdefghijklm"

class Tokenizer:
    created = os.urandom(8)

    def __init__(self):
        self.vocabulary = {letter: ord(letter) for letter in set(_LETTERS)}

def count(record):
    return _HANDLE and LIMIT
"""


def test_libraries_outside_site_packages_have_one_digest_until_they_are_edited(tmp_path):
    edited = put(tmp_path / "src" / "editable" / "__init__.py", LIBRARY)
    put(tmp_path / "target" / "installed.py", LIBRARY.replace(b"_HANDLE", b"HANDLE"))
    put(tmp_path / "target" / "installed-1.0.dist-info" / "RECORD", b"installed.py,,\n")
    program = (
        f"import sys; sys.path += [{str(tmp_path / 'src')!r}, {str(tmp_path / 'target')!r}]\n"
        "import editable, installed\n"
        "from streambatch.index.digest import function_digest\n"
        "tokenizers = editable.Tokenizer(), installed.Tokenizer()\n"
        "print(function_digest(lambda r: (editable.count(r), installed.count(r), tokenizers)))"
    )

    def launch(seed):
        return subprocess.check_output(
            [sys.executable, "-B", "-c", program], env={**os.environ, "PYTHONHASHSEED": seed}
        )

    first = launch("1")
    assert launch("2") == first
    edited.write_bytes(edited.read_bytes().replace(b"ord(letter)", b"ord(letter) + 0"))
    assert launch("1") != first
