"""An HTTP request that is built once and sent many times."""

import asyncio
from collections.abc import Mapping
from copy import copy

import aiohttp
from multidict import CIMultiDict
from yarl import URL


class PreparedGet:
    """A GET on a session's connections, so with its certificates. Redirects are not followed.

    `session.get` builds each request anew and looks after cookies, redirects and logins, which takes nearly as much
    CPU as sending it and receiving a block. So this makes only the calls to aiohttp that `session.get` ends with.
    """

    def __init__(
        self,
        session: aiohttp.ClientSession,
        url: str,
        headers: Mapping[str, str],
        proxy: str | None,
        proxy_headers: Mapping[str, str] | None,
        read_timeout: float | None,
    ) -> None:
        assert session.connector is not None
        self._connector, self._connect_timeout, self._read_timeout = session.connector, session.timeout, read_timeout
        self._request = aiohttp.ClientRequest(
            "GET",
            URL(url, encoded=True),
            headers=CIMultiDict({**headers, "Accept-Encoding": "identity"}),
            proxy=URL(proxy) if proxy else None,
            proxy_headers=proxy_headers,
            loop=asyncio.get_running_loop(),
        )

    async def send(self, more_headers: Mapping[str, str]) -> aiohttp.ClientResponse:
        """The reply, once its headers have come. The caller must release it."""
        request = copy(self._request)
        request.headers = request.headers.copy()
        request.headers.update(more_headers)
        connection = await self._connector.connect(request, [], self._connect_timeout)
        try:
            assert connection.protocol is not None
            connection.protocol.set_response_params(
                read_until_eof=True, auto_decompress=False, read_timeout=self._read_timeout, read_bufsize=1 << 20
            )
            return await (await request.send(connection)).start(connection)
        except BaseException:
            if request.response:
                request.response.close()
            connection.close()
            raise
