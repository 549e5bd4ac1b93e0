"""Paths and URLs taken apart, so that they can be joined, and shown without their credentials."""

import os
import re
from dataclasses import dataclass, field, replace
from typing import Self
from urllib.parse import quote, unquote

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+._-]*)://")
_FLATTENED_URL = re.compile(r"(s3a?|gs|gcs|az|abfss?|hf|https?):/[^/]")
# The second form is a password with a slash in it, as cloud secrets often have. It must not match "host:8080/a@b".
_LOGIN = re.compile(r"[^/?#]*@|[^/:?#\[]*:(?!\d*(?:[/?#]|$))[^@]*@")
_AT_SIGN_IS_NO_LOGIN = ("abfs", "abfss", "az", "hf", "memory", "wasb", "wasbs")
WEB = ("http", "https")


@dataclass(frozen=True, repr=False)
class Address:
    """`scheme://login@path?query`. A local file has only an absolute `path`; a URL's starts with its host or bucket."""

    scheme: str
    login: str
    path: str
    query: str
    commit: str = field(default="", compare=False)
    """The version to read, on a store that has versions. Empty means the latest. It is no part of the file's name."""

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _SCHEME.match(text)
        if match is None:
            return cls._local(text)
        scheme, rest = match[1].lower(), text[match.end() :]
        if scheme in ("file", "local"):
            return cls._local(unquote(re.sub(r"^localhost/", "/", rest)))
        found = None if scheme in _AT_SIGN_IS_NO_LOGIN else _LOGIN.match(rest)
        login = found[0] if found else ""
        # Away from the web, a question mark that no "name=" follows is a wildcard.
        split = re.search(r"[?#]" if scheme in WEB else r"\?[\w-]+=", rest[len(login) :])
        stop = len(login) + split.start() if split else len(rest)
        return cls(scheme, login, rest[len(login) : stop].rstrip("/"), rest[stop:])

    @classmethod
    def _local(cls, path: str) -> Self:
        if not path:
            raise ValueError('the path is empty; give a path or a URL ("." is the current folder)')
        if match := _FLATTENED_URL.match(path):
            raise ValueError(f"a path starts with {match[1]}:/, not {match[1]}://; pass URLs as str, not as a Path")
        return cls("", "", os.path.abspath(os.path.expanduser(path)), "")

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.login}{self.path}{self.query}" if self.scheme else self.path

    @property
    def name(self) -> str:
        name = self.path.rpartition("/")[2]
        return unquote(name) if self.scheme in WEB else name

    @property
    def parent(self) -> Self:
        if not self.scheme:
            return replace(self, path=os.path.dirname(self.path))
        return replace(self, path=self.path.rsplit("/", 1)[0])

    def child(self, name: str) -> Self:
        if name.startswith("/") or not name or ".." in name.split("/"):
            raise ValueError(f"{name!r} is not the name of something inside {self}")
        folder = self.path.rstrip("/") + "/" if self.path else ""
        return replace(self, path=folder + (quote(name) if self.scheme in WEB else name))

    def __str__(self) -> str:
        return printable(f"{self.scheme}://{self.path}" if self.scheme else self.path)


def printable(text: str) -> str:
    """Spell out control characters, so that a file's name or a server's reply cannot drive the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
