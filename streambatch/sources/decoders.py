"""The `decode=` and `unpickle=` options of `Records`: checking them, and choosing each field's decoder."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

from streambatch.core.arguments import listed
from streambatch.formats import codecs
from streambatch.formats.decoding import Decoding
from streambatch.media.audio import Audio
from streambatch.media.images import Image

Choice = bool | Callable[..., Any]
"""For one field: True for its default decoder, False for none, or a decoder."""
Handler = Callable[[str, bytes], Any]
"""webdataset's kind of decoder. It gets a member's name too, and returns None for one that it does not decode."""

_FORMS = (
    'decode takes True, False, a decoder for each field as in {"jpg": sb.Image(size=224), "mp4": my_function}, '
    "or a list of webdataset's handlers"
)
_USUAL_EXTENSIONS = {"image/*": "png", "audio/*": "wav", "video/*": "mp4"}


class Decoders:
    """What the user asked for: decoders `by_name`, a list that goes `by_type` of file, and a `default` for the rest."""

    def __init__(self, decode: Any = True, unpickle: Any = ()) -> None:
        self.unpickle = _field_names("unpickle", unpickle)
        self.default = decode is not False
        self.by_name: dict[str, Choice] = {}
        self.by_type: list[Any] = []
        self._replaced: dict[object, bool] = {}
        if isinstance(decode, Mapping):
            self.by_name = {name: _checked_choice(name, decode[name]) for name in _field_names("decode", decode)}
        elif isinstance(decode, list | tuple):
            self.by_type = [_checked_handler(item) for item in decode]
        elif isinstance(decode, Image | Audio) or _is_handler(decode):
            self.by_type = [decode]
        elif not isinstance(decode, bool):
            as_list = f", as in decode=[{decode!r}]" if isinstance(decode, str) else ""
            raise TypeError(f"decode={decode!r} is not understood; {_FORMS}{as_list}")
        for name in self.unpickle:
            if self.named(name) is not True:
                raise ValueError(f"unpickle names {name!r}, but decode= says otherwise; leave one of them out")

    def decoding(self, fields: Any = None) -> Decoding:
        """What to tell the source that is opened, so that the fields which need it arrive as bytes."""
        return Decoding(None if fields is None else _field_names("fields", fields), self.default, self.unpickle, self)

    def __contains__(self, name: object) -> bool:
        """Whether a tar's field has another decoder than its default."""
        if name not in self._replaced:  # Readers ask for every block, and asking a handler may be slow.
            self._replaced[name] = self.choose(str(name), codecs.codec_of(str(name))) is not True
        return self._replaced[name]

    def named(self, name: str) -> Choice:
        groups = (choice for group, choice in self.by_name.items() if name in group.split(";"))
        return self.by_name.get(name, next(groups, self.default))

    def choose(self, name: str, codec: str | None) -> Choice:
        """The choice for a field, with handlers turned into a function of bytes."""
        choice = self.named(name)
        if _is_handler(choice):
            return _Handlers(_member_name(name, codec), (choice,), None)
        if choice is not True or not self.by_type:
            return choice
        key, handlers = _member_name(name, codec), []
        for item in self.by_type:
            if not isinstance(item, Image | Audio):
                handlers += [item] if _may_decode(item, key) else []
            elif codecs.media_kind(key) == media_kind_of(item):
                return _Handlers(key, tuple(handlers), item) if handlers else item
        usual = codecs.decoder(name, (codec or "bin").removesuffix(".gz"), name in self.unpickle)
        return _Handlers(key, tuple(handlers), usual) if handlers else True


def media_kind_of(choice: Choice) -> str | None:
    return "image" if isinstance(choice, Image) else "audio" if isinstance(choice, Audio) else None


def needs_inflating(choice: Choice) -> bool:
    """Whether a decoder expects what is inside a ".gz". A plain function gets the bytes as they are stored."""
    return isinstance(choice, Image | Audio | _Handlers)


@dataclass(frozen=True)
class _Handlers:
    """Tries handlers in turn, as webdataset does. If none decodes the file, `otherwise` does."""

    key: str
    handlers: tuple[Any, ...]
    otherwise: Callable[[bytes], Any] | None

    def __call__(self, data: bytes) -> Any:
        key = self.key
        for handler in self.handlers:
            result = handler(key, data)
            if isinstance(result, import_module("webdataset.autodecode").Continue):
                key, data = result.key, result.data
            elif result is not None:
                return result
        if self.otherwise is None:
            raise ValueError(f"its handler does not decode files whose names end in {key!r}")
        return (self.otherwise if key == self.key else codecs.decoder(key))(data)


def _member_name(name: str, codec: str | None) -> str:
    """What a handler is told. A field that is not named after its files' extension gets one added."""
    name, codec = name.removesuffix(".gz"), (codec or "").removesuffix(".gz")
    extension = _USUAL_EXTENSIONS.get(codec, codec)
    return f".{name}" if extension in ("", codecs.codec_of(name)) else f".{name}.{extension}"


def _may_decode(handler: Handler, key: str) -> bool:
    """webdataset's own handlers go by the name alone, so they can be asked beforehand. Others cannot."""
    if not str(getattr(getattr(handler, "func", handler), "__module__", "")).startswith("webdataset"):
        return True
    if isinstance(handler, partial) and "f" in handler.keywords:  # From `handle_extension`; `f` is the user's.
        handler = partial(handler, f=len)
    try:
        return handler(key, b"") is not None
    except Exception:
        return True


def _is_handler(value: Any) -> bool:
    return callable(value) and _accepts(value, 2) and not _accepts(value, 1)


def _accepts(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # Some built-in functions have no signature.
        return count == 1
    return True


def _checked_choice(name: str, choice: Any) -> Choice:
    if choice is Image or choice is Audio:
        raise TypeError(f"decode[{name!r}] is the class {choice.__name__}; write sb.{choice.__name__}()")
    if isinstance(choice, bool) or (callable(choice) and (_accepts(choice, 1) or _accepts(choice, 2))):
        checked: Choice = choice
        return checked
    raise TypeError(
        f"decode[{name!r}] is {choice!r}, which is not understood; give sb.Image(), sb.Audio(), a function of bytes, "
        'a handler such as webdataset.imagehandler("pil"), or False for the bytes'
    )


def _checked_handler(item: Any) -> Any:
    if isinstance(item, str):
        webdataset = import_module("webdataset.autodecode")
        if item not in webdataset.imagespecs:
            raise ValueError(f"decode has {item!r}, which is none of {listed(webdataset.imagespecs)}; {_FORMS}")
        return webdataset.imagehandler(item)
    if not (isinstance(item, Image | Audio) or _is_handler(item)):
        raise TypeError(f"decode has {item!r}, which is no handler that takes a name and bytes; {_FORMS}")
    return item


def _field_names(argument: str, names: Any) -> tuple[str, ...]:
    found = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    if not all(isinstance(name, str) for name in found):
        raise TypeError(f"{argument} takes the names of fields, not {names!r}")
    return tuple(dict.fromkeys(found))
