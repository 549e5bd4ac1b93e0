"""Keeps idle HTTP connections within the budget of open files.

aiohttp keeps as many idle connections to each host as were ever in use at once, which adds up over many hosts. So
while more are open than their share, each request asks for its connection to be closed afterwards.
"""

import socket
import weakref
from typing import Any

from streambatch.storage import open_files

_made: weakref.WeakSet[socket.socket] = weakref.WeakSet()  # Only the thread of the event loop touches it.


def counted_socket(address_info: tuple[Any, ...]) -> socket.socket:
    """For aiohttp's `socket_factory`."""
    _made.add(new := socket.socket(*address_info[:3]))
    return new


def connection_header() -> dict[str, str]:
    share = open_files.share()
    if len(_made) > share:
        _made.difference_update([one for one in _made if one.fileno() < 0])
    return {"Connection": "close"} if len(_made) > share else {}
