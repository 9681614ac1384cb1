"""Stage one file from a web server.

fsspec's HTTP client takes every failure for a missing file and drops `Last-Modified`.
"""

import ssl
import urllib.parse
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import httpx

from resnet.errors import UserError
from resnet.files import StorageError, retrying

T = TypeVar("T")
RETRY_SECONDS: tuple[float, ...] = (1, 4, 15, 40)
_TIMEOUT_SECONDS = 60
_TRANSIENT_STATUSES = (408, 425, 429)  # All from 500 on are transient too.
_WEB_PAGES = ("text/html", "application/xhtml+xml")


class HttpSource:
    """It has the two methods of an fsspec file system that staging calls."""

    def info(self, url: str) -> dict[str, Any]:
        def describe(response: httpx.Response) -> dict[str, Any]:
            headers = response.headers
            length, modified = headers.get("Content-Length", ""), headers.get("Last-Modified")
            return {
                "name": url,
                "type": "file",
                "size": int(length) if length.isdecimal() and _is_raw(url, response) else None,
                "ETag": headers.get("ETag"),
                # A file from this very second could change again and keep its time.
                "last_modified": None if modified == headers.get("Date") else modified,
            }

        return _request(url, describe)

    def get_file(self, url: str, target: str) -> None:
        def save(response: httpx.Response) -> None:
            with Path(target).open("wb") as file:
                file.writelines(response.iter_raw() if _is_raw(url, response) else response.iter_bytes())

        _request(url, save)


def file_name(url: str) -> str:
    return PurePosixPath(urllib.parse.urlsplit(url).path).name


def _is_raw(url: str, response: httpx.Response) -> bool:
    """A server may call a .gz file "encoded", but it is that file which is wanted."""
    return response.headers.get("Content-Encoding", "identity") == "identity" or file_name(url).endswith("gz")


def _refuse_web_page(url: str, response: httpx.Response) -> None:
    kind = response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
    if response.url.path.endswith("/") or (kind in _WEB_PAGES and not file_name(url).endswith((".html", ".htm"))):
        raise UserError(
            f"{_shown(url)} is a folder's index or another web page, such as a login form, and not data; "
            "give each file's own address as an input, or use a path or s3://"
        )


def _request(url: str, use: Callable[[httpx.Response], T]) -> T:
    """Always GET, since signed addresses and some servers refuse HEAD. A body is fetched only if `use` reads it."""

    def attempt() -> T:
        headers = {"Accept-Encoding": "identity"}
        try:
            with httpx.stream("GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS) as response:
                if response.status_code != 200:
                    problem = f"HTTP {response.status_code} {response.reason_phrase}"
                    _refuse_for_good(url, response.status_code, problem)
                    raise httpx.HTTPError(problem)
                _refuse_web_page(url, response)
                return use(response)
        except (httpx.InvalidURL, httpx.UnsupportedProtocol, httpx.TooManyRedirects) as error:
            raise UserError(f"cannot read {_shown(url)}: {error}; correct the input's source") from None
        except httpx.ConnectError as error:
            if _is_untrusted(error):
                raise UserError(f"cannot trust {_shown(url)}: {error}; name its authority in SSL_CERT_FILE") from None
            raise

    try:
        return retrying(RETRY_SECONDS, lambda error: isinstance(error, httpx.HTTPError))(attempt)
    except httpx.HTTPError as error:
        raise StorageError(
            f"cannot fetch {_shown(url)}: {str(error) or type(error).__name__}, even after {sum(RETRY_SECONDS):g} s "
            "of retries; run the same command again once the server works"
        ) from None


def _is_untrusted(error: BaseException | None) -> bool:
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None


def _refuse_for_good(url: str, status: int, problem: str) -> None:
    if status in (404, 410):
        raise UserError(f"there is nothing at {_shown(url)}; correct the input's source")
    if status < 500 and status not in _TRANSIENT_STATUSES:
        raise UserError(f"cannot read {_shown(url)}: {problem}; check the address and its credentials")


def _shown(url: str) -> str:
    """Leave out the query, which may hold a signature."""
    return url.partition("?")[0]
