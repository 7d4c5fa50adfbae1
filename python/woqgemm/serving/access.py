"""Who may call: the names that the server answers to, its key, and how long a caller may idle."""

import asyncio
import ipaddress
import secrets
from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from woqgemm.serving.protocol import Refusal, error_body

IDLE_SECONDS = 30.0


def _host_name(address: str) -> str:
    """Without its port. It is empty if the address is malformed."""
    try:
        return "" if "@" in address else (urlsplit(f"//{address}").hostname or "").rstrip(".")
    except ValueError:
        return ""


class Access:
    """A web page can point a name of its own at a loopback address, and so read the answers. It
    cannot choose the Host header, or leave out the Origin of a POST.

    `own` is the name and the address that the server listens on, and `allowed` any further names.
    """

    def __init__(
        self, app: ASGIApp, own: tuple[str, str], allowed: Iterable[str], key: str | None
    ) -> None:
        self._app, self._key = app, key
        self._allowed = {_host_name(name) or name.lower() for name in allowed}
        self._own = {"localhost", "127.0.0.1", "::1", *(name.lower() for name in own)}
        self._checks_host = bool(self._allowed) or ipaddress.ip_address(own[1]).is_loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        try:
            self._check(Headers(scope=scope), scope["path"])
        except Refusal as error:
            app = JSONResponse(error_body(error.status, str(error), error.code), error.status)
        await app(scope, receive, send)

    def _check(self, headers: Headers, path: str) -> None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if self._checks_host and _host_name(host) not in self._own | self._allowed:
            raise Refusal(403, f"Host is {host!r}; the server needs --allow-host for that name")
        if origin is not None:
            address = origin.partition("://")[2]
            is_own = address == host and _host_name(host) in self._own
            if not is_own and _host_name(address) not in self._allowed:
                raise Refusal(403, f"Origin is {origin!r}; the server needs --allow-host for it")
        if self._key is not None and path != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = secrets.compare_digest(key.encode("latin-1"), self._key.encode())
            if scheme.lower() != "bearer" or not is_right:
                raise Refusal(401, "the API key is missing or wrong", "invalid_api_key")


class ClosingWhenIdle(H11Protocol):
    """uvicorn times a connection only between requests, and not before or inside one."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._restart_timer()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._restart_timer()

    def _restart_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self.loop.call_later(IDLE_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        cycle = self.cycle
        if cycle is None or cycle.more_body or cycle.response_complete:
            self.transport.close()
