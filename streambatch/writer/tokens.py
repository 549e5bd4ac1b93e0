"""The `tokens` field that `streambatch write --tokenizer` adds."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from streambatch.core.arguments import import_extra, listed, suggestion
from streambatch.core.schema import Field, describe
from streambatch.writer.values import utf8

TOKENS = "tokens"


class Tokens:
    """Tokenises text fields, joined by newlines. `tokenizer` is "bytes", a file, its folder, or a name on the Hub."""

    def __init__(self, tokenizer: str, text_fields: Sequence[str]) -> None:
        self._tokenizer = None if tokenizer == "bytes" else _load(tokenizer)
        self.text_fields = text_fields

    def check(self, fields: Mapping[str, Field], kept: Sequence[str]) -> None:
        if TOKENS in kept:
            raise ValueError(
                f"the input already has a field {TOKENS!r}; leave it out by naming the others with --field"
            )
        texts = [name for name, field in fields.items() if field.kind == "text"]
        for name in self.text_fields:
            if name not in texts:
                problem = f"is {describe(fields[name])}, not text" if name in fields else "is not there"
                remedy = f"choose --text-field from {listed(texts)}" if texts else "the input has no field of text"
                raise ValueError(f"the field {name!r} {problem}; {remedy}{suggestion(name, texts)}")

    def add_to(self, record: dict[str, Any]) -> None:
        if missing := [name for name in self.text_fields if record[name] is None]:
            raise ValueError(f"it has no {missing[0]!r} to tokenise; give it text, even if empty, or remove the record")
        text = "\n".join(record[name] for name in self.text_fields)
        try:
            data = utf8(text)
        except ValueError as error:
            raise ValueError(f"the text that starts with {text[:40]!r} {error}") from None
        ids = self._tokenizer.encode(text).ids if self._tokenizer else np.frombuffer(data, np.uint8)
        record[TOKENS] = np.array(ids, np.int32)


def _load(name: str) -> Any:
    library = import_extra("tokenizers", "tokenizers", f"--tokenizer {name!r}")
    file = os.path.join(name, "tokenizer.json") if os.path.isdir(name) else name
    is_file = os.path.exists(name) or name.endswith(".json") or name.startswith((".", "/"))
    try:
        tokenizer = library.Tokenizer.from_file(file) if is_file else library.Tokenizer.from_pretrained(name)
    except Exception as error:  # The library raises bare exceptions.
        raise ValueError(
            f"the tokenizer {name!r} cannot be loaded ({str(error)[:200]}); "
            "give 'bytes', a tokenizer.json, or a name on the Hugging Face Hub"
        ) from None
    # A tokenizer's file may carry the settings of some model's training run.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
