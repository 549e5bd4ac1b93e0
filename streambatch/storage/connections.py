"""Finding the driver for a URL, and keeping one connection to each store in each process."""

import math
import os
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import fsspec

from streambatch.core.arguments import missing_extra, suggestion
from streambatch.storage.address import WEB, Address
from streambatch.storage.generic import GenericStore, GoogleStore
from streambatch.storage.remote import RemoteStore

_EXTRAS = {
    **dict.fromkeys(("s3", "s3a"), ("s3fs", "s3")),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gcs")),
    **dict.fromkeys(("az", "abfs", "abfss"), ("adlfs", "azure")),
    **dict.fromkeys(WEB, ("aiohttp", "http")),
    "hf": ("huggingface_hub", "hf"),
}

# A forked child keeps its parent's entries and never touches them. If they were collected, their finalizers would
# close connections in an event loop whose selector the parent still uses.
_stores: dict[tuple[int, str, float], list[RemoteStore]] = {}


def connect(address: Address, options: Mapping[str, Any]) -> RemoteStore:
    driver = _driver(address)
    kind = _kind(address.scheme)
    if kind in (GenericStore, GoogleStore):
        options = {**driver._get_kwargs_from_urls(address.url), **options}
    timeout = _timeout()
    stores = _stores.setdefault((os.getpid(), address.scheme, timeout), [])
    for store in stores:
        if store.driver is driver and store.options == options:
            return store
    stores.append(store := kind(driver, dict(options), timeout))
    return store


def _driver(address: Address) -> Any:
    try:
        if address.scheme in ("gs", "gcs") and "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT" not in os.environ:
            return import_module("gcsfs.core").GCSFileSystem  # The default class uses gRPC, which a fork can hang.
        return fsspec.get_filesystem_class(address.scheme)
    except ImportError as error:
        if address.scheme in _EXTRAS:
            raise missing_extra(*_EXTRAS[address.scheme], str(address)) from error
        raise
    except ValueError:
        hint = suggestion(address.scheme, fsspec.available_protocols()) or "; install its fsspec driver"
        raise ValueError(f"{address} has the unknown protocol {address.scheme!r}{hint}") from None


def _kind(scheme: str) -> type[RemoteStore]:
    """Three of the stores import their extra, so they are imported only when they are needed."""
    if scheme in WEB:
        from streambatch.storage.web import WebStore

        return WebStore
    if scheme in ("s3", "s3a"):
        from streambatch.storage.s3 import S3Store

        return S3Store
    if scheme == "hf":
        from streambatch.storage.hub import HubStore

        return HubStore
    return GoogleStore if scheme in ("gs", "gcs") else GenericStore


def _timeout() -> float:
    text = os.environ.get("STREAMBATCH_TIMEOUT") or "30"
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise ValueError(f"STREAMBATCH_TIMEOUT={text!r} is not a number of seconds above zero")
    return seconds
