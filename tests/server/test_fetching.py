"""What the server may fetch and hold. Every site here is the test's own."""

import threading

import anyio
import pytest

from ferrule.errors import InputError
from ferrule.server import fetching, pictures
from tests.media.files import data_url, noise, saved
from tests.server.page.mocks import listening
from tests.server.sites import Site


@pytest.fixture
def site():
    with listening(Site()) as site:
        site.host, site.files["/a"] = site.url.removeprefix("http://"), b"a" * 600
        yield site


def fetch(hosts, *links):
    fetcher = fetching.Fetcher(fetching.parse_hosts(hosts))
    return [*anyio.run(fetcher.fetch, {f"Image {n}": x for n, x in enumerate(links, 1)}).values()]


def test_nothing_is_asked_of_a_host_that_is_not_allowed(site):
    with listening(Site()) as other:
        for hosts, link, cause in [
            ([], f"{other.url}/a", "this server fetches none"),
            ([site.host], f"{other.url}/a", "not among"),
            (["127.0.0.1"], f"{other.url}/a", "not among"),
            ([site.host], site.url.replace("127.0.0.1", "localhost"), "not among"),
            ([site.host], other.url.replace("//", f"//{site.host}@"), "user name"),
            ([site.host], f"{site.url}/\0", "no valid http"),
        ]:
            with pytest.raises(InputError, match=cause):
                fetch(hosts, f"{site.url}/a", link)
        assert not site.asked
        for target in f"{other.url}/a", f"ftp://{site.host}/a":
            with pytest.raises(InputError, match="Image 1 was redirected"):
                fetch([site.host], f"{site.url}/to?{target}")
        assert not other.asked


def test_redirects_are_counted_and_leave_no_cookie_for_the_next_request(site, monkeypatch):
    with listening(Site()) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert fetch([site.host], f"{site.url}{'/to?' * 3}/a") == [b"a" * 600]
    with pytest.raises(InputError, match="more than 3 times"):
        fetch([site.host], f"{site.url}{'/to?' * 4}/a")
    assert not proxy.asked and "cookie" not in site.asked[4][1]


@pytest.mark.parametrize(
    ("paths", "cause"),
    [
        (["/a", "/a"], "Image 2 is too large"),
        (["/boast"], "too large"),
        (["/endless?900"], "too large"),
        (["/a", "/absent"], "Image 2 cannot be fetched: its host gave status 404"),
        (["/silent"], "cannot be fetched"),
    ],
)
def test_size_and_failures(site, monkeypatch, paths, cause):
    monkeypatch.setattr(fetching, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match=cause):
        fetch([site.host], *(site.url + path for path in paths))


def test_a_trickle_is_cut_off_and_a_packed_body_is_not_unpacked(site, monkeypatch):
    assert len(fetch([site.host], f"{site.url}/packed")[0]) < 2000
    monkeypatch.setattr(fetching, "MAX_SECONDS", 0.2)
    with pytest.raises(InputError, match="seconds ran out"):
        fetch([site.host], f"{site.url}/endless?1")


def test_how_hosts_are_written():
    found = fetching.parse_hosts(["Example.COM", "[::1]:9000", "bücher.example:443"])
    assert found == {("example.com", None), ("::1", 9000), ("bücher.example", 443)}
    for name in "", "*", "https://example.com", "example.com/a", "a@b", "a:99999":
        with pytest.raises(InputError, match="--image-hosts takes"):
            fetching.parse_hosts([name])


def test_requests_wait_for_room_give_it_back_and_decode_off_the_event_loop(monkeypatch):
    threads, decode = [], pictures.open_picture

    def watched(file, name):
        threads.append(threading.current_thread())
        return decode(file, name=name)

    monkeypatch.setattr(pictures, "open_picture", watched)
    monkeypatch.setattr(pictures, "HELD_PIXELS", 300)
    monkeypatch.setattr(pictures, "_SHARE", 100)

    def asking(data):
        return [{"role": "user", "content": [{"type": "image_url", "image_url": data_url(data)}]}]

    async def requests():
        door, whole = pictures.Pictures("m", True, frozenset()), saved(noise(10, 30))
        async with door.opened(asking(saved(noise(10, 20)))):
            with anyio.move_on_after(0.2) as waiting:
                async with door.opened(asking(whole)):
                    pass
            assert waiting.cancelled_caught and len(threads) == 1
        with anyio.fail_after(30):
            with pytest.raises(InputError, match="cut short"):
                async with door.opened(asking(whole[:200])):
                    pass
            async with door.opened(asking(whole)) as (message,):
                assert message["content"][0]["image"].pixels.shape == (10, 30, 3)

    anyio.run(requests)
    assert threading.current_thread() not in threads
