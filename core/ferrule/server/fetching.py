"""Fetches the pictures that a request links to, from the hosts that the server's owner allows."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

import anyio
import httpx2

from ferrule.errors import InputError
from ferrule.server.bodies import gathered

MAX_BYTES = 32 << 20
MAX_SECONDS = 20
"""Both are for all of a request's pictures together."""
MAX_REDIRECTS = 3

Host = tuple[str, int | None]
"""A name or an address, and a port unless it is the scheme's own."""

_HOST = re.compile(r"([\w.-]+|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?", re.IGNORECASE)
_PORTS = {"http": 80, "https": 443}
# A compressed body would be unpacked before it could be counted.
_HEADERS = {"accept": "image/*", "accept-encoding": "identity", "user-agent": "ferrule"}


def parse_hosts(names: Iterable[str]) -> frozenset[Host]:
    return frozenset(map(_host, names))


def _host(name: str) -> Host:
    fault = InputError(
        f"--image-hosts takes hosts such as example.com or 127.0.0.1:9000, not {name!r:.80}."
    )
    if not (match := _HOST.fullmatch(name)) or int(match[2] or 0) > 65535:
        raise fault
    try:
        return httpx2.URL(f"http://{match[1]}").host, int(match[2]) if match[2] else None
    except (httpx2.InvalidURL, UnicodeError):
        raise fault from None


class Fetcher:
    def __init__(self, hosts: frozenset[Host]) -> None:
        self._hosts = hosts
        # Reading the certificates is too slow for the event loop.
        self._tls = httpx2.create_ssl_context() if hosts else True

    async def fetch(self, links: Mapping[str, str]) -> dict[str, bytes]:
        """Files for URLs, both by the names that errors call them. All are checked first."""
        urls = {name: self._allowed(name, link) for name, link in links.items()}
        files, room = {}, MAX_BYTES
        deadline = anyio.current_time() + MAX_SECONDS
        # A client for each request, so that no cookie passes from one to another.
        async with httpx2.AsyncClient(
            headers=_HEADERS, verify=self._tls, timeout=None, trust_env=False
        ) as http:
            for name, url in urls.items():
                try:
                    with anyio.fail_after(deadline - anyio.current_time()):
                        files[name] = await self._file(http, name, url, room)
                except TimeoutError:
                    raise _failure(name, f"the limit of {MAX_SECONDS} seconds ran out") from None
                except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
                    raise _failure(name, str(error).rstrip(".") or type(error).__name__) from None
                room -= len(files[name])
        return files

    async def _file(self, http: httpx2.AsyncClient, name: str, url: httpx2.URL, room: int) -> bytes:
        for _ in range(1 + MAX_REDIRECTS):
            async with http.stream("GET", url) as answer:
                if not answer.next_request:
                    return await _body(answer, name, room)
                url = self._allowed(f"{name} was redirected, and", str(answer.next_request.url))
        raise _failure(name, f"it is redirected more than {MAX_REDIRECTS} times")

    def _allowed(self, subject: str, link: str) -> httpx2.URL:
        """The URL that is checked is the very one that is requested, so no two parsers differ."""
        if not self._hosts:
            raise InputError(
                f"{subject} is a URL, and this server fetches none. Send its data in base64, "
                "or start the server with --image-hosts."
            )
        try:
            url = httpx2.URL(link)
            host, usual = url.host, _PORTS[url.scheme]
        except (httpx2.InvalidURL, UnicodeError, KeyError):
            raise InputError(f"{subject} has no valid http or https URL: {link!r:.200}.") from None
        if url.userinfo:
            raise InputError(f"{subject} has a user name in its URL. Send its data in base64.")
        port = usual if url.port is None else url.port
        if not {(host, port), (host, None if port == usual else port)} & self._hosts:
            raise InputError(
                f"{subject} is on {url.netloc.decode():.200}, which is not among the server's "
                "--image-hosts. Send its data in base64."
            )
        return url


async def _body(answer: httpx2.Response, name: str, room: int) -> bytes:
    too_large = InputError(
        f"{name} is too large: the limit for all that a request links to is "
        f"{MAX_BYTES >> 20} MiB. Scale it down."
    )
    if answer.status_code != 200:
        raise _failure(name, f"its host gave status {answer.status_code}")
    return bytes(await gathered(answer.headers, answer.aiter_raw(), room, too_large))


def _failure(name: str, cause: str) -> InputError:
    return InputError(f"{name} cannot be fetched: {cause:.200}. Send its data in base64.")
