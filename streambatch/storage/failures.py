"""What a driver's exception means: whether to try again, and what to tell the user."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from streambatch.core.errors import StorageError
from streambatch.storage.address import Address, printable
from streambatch.storage.open_files import NO_DESCRIPTORS
from streambatch.storage.store import not_found

# By name, because the libraries that define them (aiohttp, botocore, httpx, requests, Azure) are optional.
_PASSING = {
    *("TimeoutError", "ConnectionError", "EOFError", "gaierror", "IncompleteRead", "IncompleteReadError"),
    *("ClientConnectionError", "ClientPayloadError", "HttpProcessingError", "HTTPClientError", "ResponseParserError"),
    *("TransportError", "ChunkedEncodingError", "Timeout", "ServiceRequestError", "ServiceResponseError"),
    *("FlexibleChecksumError", "ChecksumError", "CredentialRetrievalError", "MetadataRetrievalError"),
}
_SECRET_OPTION = re.compile(r"key|secret|token|pass|auth|credential|connection|headers|cookies", re.IGNORECASE)


class BadReply(Exception):
    """An HTTP reply that is neither the data nor a redirect."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(f"HTTP {status}")
        self.status = status
        self.headers = headers


def status_of(error: BaseException) -> int | None:
    """The HTTP status of the failure, wherever its driver keeps it."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            found = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
        else:
            found = [getattr(holder, name, None) for holder in (cause, response) for name in ("status", "status_code")]
            found.append(vars(cause).get("code"))
        for status in found:
            if isinstance(status, int) and 300 <= status < 600:
                return status
    return None


def asked_pause(error: BaseException) -> int:
    """The seconds for which the server wants no requests: until the Hub's `RateLimit` resets, or its `Retry-After`."""
    if status_of(error) not in (429, 503):
        return 0
    for cause in _causes(error):
        headers = getattr(getattr(cause, "response", cause), "headers", None) or {}
        used_up = re.search(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d{1,9})", headers.get("RateLimit", ""))
        if seconds := used_up or re.fullmatch(r"(\d{1,9})", headers.get("Retry-After", "")):
            return int(seconds[1]) + 1  # The server may have rounded down.
    return 0


def is_out_of_descriptors(error: BaseException) -> bool:
    return any(isinstance(cause, OSError) and cause.errno in NO_DESCRIPTORS for cause in _causes(error))


def may_pass(error: BaseException) -> bool:
    """Whether the same request could succeed later. The causes count too: drivers call a busy server "not found"."""
    if "CERTIFICATE_VERIFY_FAILED" in str(error):  # Every library wraps this in a connection error of its own.
        return False
    status = status_of(error) or 0
    return bool(_kinds(error) & _PASSING) or status in (408, 429) or (status >= 500 and status != 501)


def final_error(error: BaseException, file: Address, options: Mapping[str, Any]) -> OSError:
    """The error to raise for a failure that trying again cannot help."""
    status = status_of(error)
    reason = describe(error, file, options)
    forbidden = str(error).startswith("Forbidden")  # All that gcsfs keeps of a 403.
    if status in (401, 403) or forbidden or _kinds(error) & {"PermissionError", "NoCredentialsError"}:
        remedy = "check the credentials and storage_options"
        if file.scheme in ("s3", "s3a"):
            remedy += ", and the path: S3 also refuses a missing file to those who may not list its bucket"
        return PermissionError(f"access to {file} was refused ({reason}); {remedy}")
    if status in (404, 410) or isinstance(error, FileNotFoundError):
        return not_found(file)
    return StorageError(f"a request for {file} failed ({reason}); check the URL and storage_options")


def describe(error: BaseException, file: Address, options: Mapping[str, Any]) -> str:
    """A driver's message on one line, without the credentials that it may quote."""
    text = str(error) if isinstance(error, BadReply) else f"{type(error).__name__}: {error}".removesuffix(": ")
    secrets = [*re.split(r"[:@]", file.login), *re.findall(r"=([^&]{8,})", file.query), *_secrets(options, False)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) > 3:
            text = text.replace(secret, "***")
    text = re.sub(r"(?<=://)[^/\s]*@|\?[^\s'\"]+", "", text)
    return printable(" ".join(text.split())[:300])


def _secrets(value: Any, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secrets(inner, secret or bool(_SECRET_OPTION.search(str(name))))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secrets(inner, secret)
    elif secret and isinstance(value, str):
        yield value


def _kinds(error: BaseException) -> set[str]:
    return {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}


def _wrapped(error: BaseException) -> BaseException | None:
    """Botocore keeps the cause of a failure to connect among its error's arguments."""
    cause = (vars(error).get("kwargs") or {}).get("error")
    return cause if isinstance(cause, BaseException) else None


def _causes(error: BaseException) -> list[BaseException]:
    causes = [error]
    while (cause := causes[-1].__cause__ or _wrapped(causes[-1])) and cause not in causes:
        causes.append(cause)
    return causes
