"""Fetching one URL politely, within a deadline and a size."""

import asyncio
import collections
import contextlib
import email.utils
import re
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import NamedTuple

import httpx
import tenacity

from resnet.config.data import DownloadSettings

_MOST_REDIRECTS = 10
_FIRST_BACK_OFF = 0.5
_HOST = re.compile(rb"[\w.:-]{1,253}")
_HEADERS = {"User-Agent": "resnet-horovod", "Accept": "image/*,*/*;q=0.5", "Accept-Encoding": "identity"}
# These failures may pass, so the next run tries their URLs again.
PASSING = ("throttled", "server_error", "cut_short", "unreachable", "timeout")


class Failure(Exception):
    def __init__(self, status: str, detail: str = "") -> None:
        super().__init__(status, detail)
        self.status, self.detail = status, detail


def too_large(settings: DownloadSettings) -> Failure:
    return Failure("too_large", f"over {settings.max_megabytes:g} MB")


class Fetched(NamedTuple):
    body: bytes
    redirected_to: str  # It is empty if there was no redirect.


@dataclass
class _Host:
    slots: asyncio.Semaphore
    not_before: float = 0.0


class Fetcher:
    def __init__(self, settings: DownloadSettings, ranks: int) -> None:
        self._settings = settings
        slots = max(1, settings.per_host // ranks)
        self._hosts: dict[str, _Host] = collections.defaultdict(lambda: _Host(asyncio.Semaphore(slots)))
        self._tls = httpx.create_ssl_context()

    def client(self) -> httpx.AsyncClient:
        """Each worker has its own client, since a shared pool slows down with the square of its connections."""
        limits = httpx.Limits(max_keepalive_connections=2)
        return httpx.AsyncClient(headers=_HEADERS, verify=self._tls, timeout=None, limits=limits)

    async def fetch(self, client: httpx.AsyncClient, url: str) -> Fetched:
        """Return the URL's content, or raise Failure."""
        async for attempt in tenacity.AsyncRetrying(retry=self._may_retry, wait=self._pause):
            with attempt:
                fetched = await self._follow(client, url, attempt.retry_state.attempt_number)
        return fetched

    def _may_retry(self, state: tenacity.RetryCallState) -> bool:
        """A timeout has had its time, and a dead host seldom returns within seconds."""
        retries = self._settings.retries
        allowed = {"throttled": retries, "server_error": retries, "cut_short": retries, "unreachable": min(retries, 1)}
        return state.attempt_number <= allowed.get(_status(state), 0)

    def _pause(self, state: tenacity.RetryCallState) -> float:
        """After throttling, all requests to the host wait, in `_turn_at`."""
        return 0 if _status(state) == "throttled" else self._back_off(state.attempt_number)

    def _back_off(self, attempt: int) -> float:
        return min(_FIRST_BACK_OFF * 2.0 ** (attempt - 1), self._settings.max_wait)

    async def _follow(self, client: httpx.AsyncClient, url: str, attempt: int) -> Fetched:
        """Redirects are followed here, so that each is checked and its host's limit holds."""
        target, time_left = _checked(url), self._settings.timeout
        for hop in range(_MOST_REDIRECTS + 1):
            async with self._turn_at(target) as host:
                started = time.monotonic()
                async with _as_failures(time_left), client.stream("GET", target) as response:
                    if not response.next_request:
                        self._check_status(response, host, attempt)
                        return Fetched(await self._body(response), str(target) if hop else "")
                    target = _checked(response.next_request.url)
                time_left -= time.monotonic() - started
        raise Failure("http_error", "too many redirects")

    @contextlib.asynccontextmanager
    async def _turn_at(self, url: httpx.URL) -> AsyncIterator[_Host]:
        host = self._hosts[f"{url.host}:{url.port}"]
        async with host.slots:
            while (wait := host.not_before - time.monotonic()) > 0:
                if wait > self._settings.max_wait:
                    raise Failure("throttled", f"the host asks for a pause of {wait:.0f} s")
                await asyncio.sleep(wait)
            yield host

    def _check_status(self, response: httpx.Response, host: _Host, attempt: int) -> None:
        code = response.status_code
        asked = _retry_after(response.headers.get("Retry-After", ""))
        if code == 429 or (code == 503 and asked is not None):
            host.not_before = max(host.not_before, time.monotonic() + max(asked or 0, self._back_off(attempt)))
            raise Failure("throttled", f"HTTP {code}")
        if code != 200:
            status = "not_found" if code in (404, 410) else "server_error" if code >= 500 or code == 408 else None
            raise Failure(status or "http_error", f"HTTP {code}")

    async def _body(self, response: httpx.Response) -> bytes:
        limit = self._settings.max_megabytes * 1e6
        if (stated := response.headers.get("Content-Length", "")).isdecimal() and int(stated) > limit:
            raise too_large(self._settings)
        # These encodings can expand without bound. One layer of gzip expands a thousandfold at most, which is safe.
        if (coding := response.headers.get("Content-Encoding", "").lower()) in ("br", "zstd") or "," in coding:
            raise Failure("http_error", f"unwanted Content-Encoding {coding}")
        body = bytearray()
        async for piece in response.aiter_bytes():
            body += piece
            if len(body) > limit:
                raise too_large(self._settings)
        return bytes(body)


def _status(state: tenacity.RetryCallState) -> str:
    error = state.outcome.exception() if state.outcome else None
    return error.status if isinstance(error, Failure) else ""


@contextlib.asynccontextmanager
async def _as_failures(seconds: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise Failure("timeout", "past --timeout") from None
    except (httpx.ConnectError, httpx.ProxyError) as error:
        raise Failure("unreachable", str(error)) from None
    except (httpx.InvalidURL, httpx.UnsupportedProtocol, httpx.LocalProtocolError, ValueError) as error:
        raise Failure("bad_url", str(error)) from None
    except (httpx.HTTPError, OSError) as error:
        raise Failure("cut_short", str(error) or type(error).__name__) from None


def _checked(url: str | httpx.URL) -> httpx.URL:
    try:
        parsed = httpx.URL(url)
        if parsed.scheme in ("http", "https") and _HOST.fullmatch(parsed.raw_host) and 0 < (parsed.port or 80) < 2**16:
            return parsed
    except (httpx.InvalidURL, ValueError) as error:
        raise Failure("bad_url", str(error)) from None
    raise Failure("bad_url", "not an http or https address")


def _retry_after(text: str) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):
        return float(text) if text.isdecimal() else email.utils.parsedate_to_datetime(text).timestamp() - time.time()
    return None
