"""Transforms from conversations to token ids, by a tokenizer's chat template. They need no trainer."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from streambatch.collate.options import IGNORED_LABEL
from streambatch.core.arguments import listed, whole_number

_GENERATION_MARK = re.compile(r"\{%-?\s*generation\s*-?%\}")


@dataclass(frozen=True)
class _Transform:
    tokenizer: Any
    max_length: int | None = None

    def __post_init__(self) -> None:
        if self.max_length is not None:
            whole_number("max_length", self.max_length)

    def _templated(self, messages: Any, record: Mapping[str, Any], **options: Any) -> Any:
        if not isinstance(messages, list) or not all(isinstance(one, dict) and "role" in one for one in messages):
            raise ValueError(
                'a conversation must be a list such as [{"role": "user", "content": "Hi"}], '
                f"not {messages!r:.100}; convert it in a transform of your own, which then calls this one"
            )
        tools = json.loads(record["tools"]) if isinstance(record.get("tools"), str) else record.get("tools")
        own = record.get("chat_template_kwargs") or {}
        return self.tokenizer.apply_chat_template(messages, tools=tools or None, **own, **options)

    def _field(self, record: Mapping[str, Any], name: str) -> Any:
        if record.get(name) is None:
            raise ValueError(
                f"{type(self).__name__} needs the field {name!r}, but the record has "
                f"{listed(key for key in record if record[key] is not None)}; use records.rename({name}=...)"
            )
        return record[name]


class Chat(_Transform):
    """Turns a record's `messages` into `input_ids`, and `labels` that are -100 except in the assistant's answers.

    An answer includes the token that ends it, so that the model learns to stop. Tokens beyond `max_length` are cut off.
    A record that is left with no answer gives `None`.
    """

    def __call__(self, record: Mapping[str, Any]) -> dict[str, Any] | None:
        messages = self._field(record, "messages")
        if _GENERATION_MARK.search(self.tokenizer.get_chat_template(tools=record.get("tools") or None)):
            marked = self._templated(messages, record, return_dict=True, return_assistant_tokens_mask=True)
            ids, is_answer = np.array(marked["input_ids"]), np.array(marked["assistant_masks"], bool)
        else:
            text = self._templated(messages, record, tokenize=False)
            tokens = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
            ids, (starts, stops) = np.array(tokens["input_ids"]), np.array(tokens["offset_mapping"]).T
            is_answer = np.zeros(len(ids), bool)
            for turn, message in enumerate(messages):
                if turn and message["role"] == "assistant":  # a greeting that opens the chat answers nothing
                    start, stop = self._answer_in(text, messages[: turn + 1], record)
                    is_answer |= (stops > start) & (starts < stop)
        ids, is_answer = ids[: self.max_length], is_answer[: self.max_length]
        return {"input_ids": ids, "labels": np.where(is_answer, ids, IGNORED_LABEL)} if is_answer.any() else None

    def _answer_in(self, text: str, turns: list[Any], record: Mapping[str, Any]) -> tuple[int, int]:
        """Where the last of these turns lies in the text: it is what the template adds after the prompt for it."""
        prompt = self._templated(turns[:-1], record, tokenize=False, add_generation_prompt=True)
        answered = self._templated(turns, record, tokenize=False).rstrip()
        if not (answered.startswith(prompt.rstrip()) and text.startswith(answered)):
            raise ValueError(
                "this chat template writes a turn differently when more turns follow, so the answers cannot be found; "
                "set tokenizer.chat_template to one with {% generation %} marks around them, as "
                "trl.chat_template_utils.get_training_chat_template(tokenizer) gives for well-known models"
            )
        return _shared_length(prompt, answered), len(answered)


class Preference(_Transform):
    """Turns a record's `prompt`, `chosen` and `rejected`, as texts or conversations, into what `DPOTrainer` takes.

    That is `prompt_ids`, `chosen_ids` and `rejected_ids`. `input_ids`, the prompt with the longer answer, is there for
    `length=`. Without a `prompt`, the answers' common start is the prompt. Tokens beyond `max_length` are cut off, and
    a record that is left with nothing to prefer gives `None`.
    """

    def __call__(self, record: Mapping[str, Any]) -> dict[str, Any] | None:
        prompt, answers = record.get("prompt"), [self._field(record, name) for name in ("chosen", "rejected")]
        if isinstance(answers[0], str):
            start, end = prompt or "", self.tokenizer.eos_token
            wholes = [self.tokenizer(start + answer.removesuffix(end) + end)["input_ids"] for answer in answers]
            prompt_ids = self.tokenizer(prompt)["input_ids"] if prompt else wholes[0]
        else:
            if prompt and not isinstance(prompt, str):
                answers = [prompt + answer for answer in answers]
            else:  # beside whole conversations, a prompt that is a text only repeats their first turn
                prompt = answers[0][: _shared_length(*answers)]
            wholes = [self._templated(answer, record, return_dict=False) for answer in answers]
            if not prompt:
                raise ValueError("'chosen' and 'rejected' share no first turn, so 'prompt' must be a list of turns")
            prompt_ids = self._templated(prompt, record, return_dict=False, add_generation_prompt=True)
        chosen, rejected = (np.array(ids[: self.max_length]) for ids in wholes)
        if np.array_equal(chosen, rejected):
            return None
        # A token may span the end of the prompt, and then belongs to the answer.
        split = min(_shared_length(prompt_ids, ids) for ids in wholes)
        return {
            "prompt_ids": chosen[:split],
            "chosen_ids": chosen[split:],
            "rejected_ids": rejected[split:],
            "input_ids": max(chosen, rejected, key=len),
        }


def _shared_length(first: Any, second: Any) -> int:
    differences = (number for number, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))
