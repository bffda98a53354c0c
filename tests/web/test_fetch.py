"""Names are resolved by a table here, and only the test's own loopback server is ever connected to."""

import asyncio
import gzip
from contextlib import asynccontextmanager

import httpx2
import pytest

from retinue import Policy
from retinue.web import WebFetch, addresses, fetch

from support.tool_calls import fails, results_for_code, succeeds

PUBLIC = "93.184.216.34"


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """Each name's answers in turn, and then its last again."""
    table = {}
    monkeypatch.setattr(
        addresses, "_resolve", lambda host: table[host].pop(0) if table[host][1:] else table[host][0]
    )
    return table


class Web(dict):
    """Responses by path, in place of the network."""

    def __init__(self):
        self.requests = []

    def answer(self, request):
        self.requests.append(request)
        return self[request.url.path]


@pytest.fixture
def web(monkeypatch, names):
    web = Web()
    names.update({"a.test": [[PUBLIC]], "b.test": [[PUBLIC]]})
    monkeypatch.setattr(
        fetch, "_client", lambda _: httpx2.AsyncClient(transport=httpx2.MockTransport(web.answer))
    )
    return web


def redirect(to):
    return httpx2.Response(302, headers={"Location": to})


@asynccontextmanager
async def serving(names, response):
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(response)
        await reader.read()
        writer.close()

    names["local.test"] = [["127.0.0.1"]]
    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        yield f"http://local.test:{server.sockets[0].getsockname()[1]}/"


async def test_html_comes_as_text_from_the_address_that_was_checked(web):
    html = '<style>p{}</style><h1>Café</h1><script>x()</script><p>See <a href="/b">this</a>.</p>'
    web["/"] = httpx2.Response(
        200, content=html.encode("latin-1"), headers={"Content-Type": "text/html; charset=latin-1"}
    )
    assert await succeeds(WebFetch(), "web_fetch", url="https://A.test/") == "# Café\n\nSee [this](/b)."
    [request] = web.requests
    assert (request.url.host, request.headers["Host"], request.extensions["sni_hostname"]) == (
        PUBLIC,
        "a.test",
        "a.test",
    )


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "10.0.0.1", "192.168.1.1", "169.254.0.1", "100.64.0.1", "0.0.0.0", "224.0.0.1"),
        *("::1", "fd00::1", "fe80::1", "::ffff:10.0.0.1", "64:ff9b::10.0.0.1", "2002:a00:1::"),
    ],
)
async def test_a_name_with_any_private_address_is_refused(web, names, address):
    names["a.test"] = [[PUBLIC, address]]
    assert "private" in await fails(WebFetch(), "web_fetch", url="http://a.test/")
    assert web.requests == []


async def test_a_name_that_turns_private_after_a_redirect_is_refused(web, names):
    names["a.test"], web["/"] = [[PUBLIC], ["10.0.0.1"]], redirect("/inside")
    assert "private" in await fails(WebFetch(), "web_fetch", url="http://a.test/")
    assert len(web.requests) == 1


async def test_it_asks_by_domain_and_again_after_a_redirect_to_another(web):
    web.update(
        {"/": redirect("/on"), "/on": redirect("//b.test/end"), "/end": httpx2.Response(200, text="Hi")}
    )
    asked = []
    policy = Policy(WebFetch(), on_permission=lambda request: asked.extend(request.rules) or "always")
    for _ in range(2):
        assert "web_fetch with http://b.test/end" in await succeeds(policy, "web_fetch", url="http://a.test/")
    assert {request.headers["Host"] for request in web.requests} == {"a.test"}
    assert await succeeds(policy, "web_fetch", url="http://b.test/end") == "Hi"
    assert asked == ["WebFetch(domain:a.test)", "WebFetch(domain:b.test)"]


@pytest.mark.parametrize(
    ("url", "response", "said"),
    [
        ("ftp://a.test/", None, "not an http"),
        ("a.test", None, "not an http"),
        ("http://user@a.test/", None, "not an http"),
        ("http://a.test/", redirect("file:///a"), "not an http"),
        ("http://a.test/", redirect("/"), "too many"),
        ("http://a.test/", httpx2.Response(404, text="Gone"), "404. Gone"),
        ("http://a.test/", httpx2.Response(200, headers={"Content-Type": "image/png"}), "image/png"),
        ("http://a.test/", httpx2.Response(200, html="<b>" * 5000), "nested"),
    ],
)
async def test_failures_name_their_cause(web, url, response, said):
    web["/"] = response
    assert said in await fails(WebFetch(), "web_fetch", url=url)


@pytest.mark.parametrize("allowed", ["local.test", "127.0.0.0/8"])
async def test_an_allowed_private_page_comes_in_parts_up_to_the_limit(names, allowed):
    body = gzip.compress(b"x" * 2 * fetch.BYTES)
    head = b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: %d\r\n\r\n" % len(body)
    async with serving(names, head + body) as url:
        assert "private" in await fails(WebFetch(), "web_fetch", url=url)
        tool = WebFetch(allow_private=[allowed])
        assert (await succeeds(tool, "web_fetch", url=url)).endswith("offset=15000.]")
        assert (
            await succeeds(tool, "web_fetch", url=url, offset=fetch.BYTES - 1)
            == "x\n[The page was cut off at 2 MiB.]"
        )


async def test_a_page_that_never_ends_times_out(names, monkeypatch):
    monkeypatch.setattr(fetch, "SECONDS", 0.2)
    async with serving(names, b"HTTP/1.1 200 OK\r\n\r\nslow") as url:
        assert "0.2 s" in await fails(WebFetch(allow_private=["local.test"]), "web_fetch", url=url)


async def test_code_gets_a_whole_page_or_an_error(web, tmp_path):
    pages = {"/long": "x" * 3 * fetch.PAGE_CHARACTERS, "/empty": "", "/too-long": "x" * (fetch.BYTES + 1)}
    web.update({path: httpx2.Response(200, text=text) for path, text in pages.items()})
    web["/moved"] = redirect("http://b.test/")
    calls = [("web_fetch", {"url": f"http://a.test{path}"}) for path in web]
    long, empty, too_long, moved = await results_for_code(tmp_path, *calls, allow=["web_fetch"])
    assert (long.content, empty.content) == (pages["/long"], "")
    assert too_long.is_error and "2 MiB" in too_long.content
    assert moved.is_error and "http://b.test/" in moved.content
