"""The `tokens` field that `streambatch write --tokenizer` adds."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from streambatch.core.arguments import import_extra, listed, suggestion
from streambatch.core.columns import Array
from streambatch.core.schema import Field, describe
from streambatch.writer.values import utf8

TOKENS = "tokens"


class Tokenising:
    """Tokenises text fields, joined by newlines. `tokenizer` is "bytes", a file, its folder, or a name on the Hub.

    `eos` is the id or the text of a token to end each record with, unless the tokenizer has done so.
    """

    def __init__(self, tokenizer: str, text_fields: Sequence[str], eos: str | None = None) -> None:
        self._tokenizer = None if tokenizer == "bytes" else _load(tokenizer)
        self.text_fields = text_fields
        self._eos = None if eos is None else self._token_id(eos)

    def _token_id(self, token: str) -> int:
        tokenizer, is_number = self._tokenizer, token.isascii() and token.isdigit()
        if tokenizer is None:
            if is_number and int(token) < 2**31:
                return int(token)
            raise ValueError(f"--eos {token!r} is not a token id; with --tokenizer bytes, give a number such as 256")
        number = int(token) if is_number else tokenizer.token_to_id(token)
        if number is None or number >= 2**31 or tokenizer.id_to_token(number) is None:
            special = [added.content for _, added in sorted(tokenizer.get_added_tokens_decoder().items())]
            raise ValueError(
                f"--eos {token!r} is not in the tokenizer's vocabulary; give the id or the text of one of its tokens"
                + (f", such as {listed(special, 5)}" if special else "")
            )
        return number

    def check(self, fields: Mapping[str, Field], kept: Sequence[str]) -> None:
        if TOKENS in kept:
            raise ValueError(
                f"the input already has a field {TOKENS!r}; name the fields to keep with --field, which replaces it"
            )
        texts = [name for name, field in fields.items() if field.kind == "text"]
        for name in self.text_fields:
            if name not in texts:
                problem = f"is {describe(fields[name])}, not text" if name in fields else "is not there"
                remedy = f"choose --text-field from {listed(texts)}" if texts else "the input has no field of text"
                raise ValueError(f"the field {name!r} {problem}; {remedy}{suggestion(name, texts)}")

    def text_of(self, record: Mapping[str, Any]) -> str:
        if missing := [name for name in self.text_fields if record[name] is None]:
            raise ValueError(f"it has no {missing[0]!r} to tokenise; give it text, even if empty, or remove the record")
        text = "\n".join(record[name] for name in self.text_fields)
        try:
            utf8(text)
        except ValueError as error:
            raise ValueError(f"the text that starts with {text[:40]!r} {error}") from None
        return text

    def encoded(self, texts: list[str]) -> Iterator[Array]:
        """A tokenizer works on many texts at once on all cores, and lets Python's other threads run meanwhile.

        The arrays are made only as they are asked for, since that takes one core and would keep the others waiting.
        """
        if self._tokenizer is None:
            arrays = (np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts)
        else:
            arrays = (np.fromiter(one.ids, np.int32, len(one)) for one in self._tokenizer.encode_batch_fast(texts))
        if self._eos is None:
            return arrays
        eos = np.array([self._eos], np.int32)
        return (ids if len(ids) and ids[-1] == self._eos else np.concatenate([ids, eos]) for ids in arrays)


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
