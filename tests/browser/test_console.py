"""`retinue console` in a browser, over a store on which two other processes work."""

import contextlib
import signal
import subprocess
import sys

import httpx
import pytest
from playwright.sync_api import expect

from retinue.stores import FileStore

from support.front_end import FrontEnd

pytestmark = pytest.mark.browser
HOSTILE = '"></textarea><script>alert(1)</script><img src=x onerror=alert(2)>'
expect.set_options(timeout=15_000)


@pytest.fixture(scope="module")
def console(store_folder, replicas):
    command = [sys.executable, "-m", "retinue", "console", "--store", store_folder]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process.stderr.readline().split()[-1]
            process.send_signal(signal.SIGINT)
            assert (process.wait(20), process.stderr.read()) == (0, "")
        finally:
            process.kill()


@pytest.fixture
def user(request, replicas):
    def user(text, name=request.node.name[:40], thread="t"):
        (front := FrontEnd(name, thread).write(text)).post(replicas[0])
        return front

    return user


@pytest.mark.guarantee("web.guarded")
def test_it_listens_on_loopback_and_needs_its_token(console):
    site = console.rsplit("/", 2)[0]
    assert site.startswith("http://127.0.0.1:")
    with httpx.Client(trust_env=False) as client:
        for url in (site, f"{site}/inbox", f"{site}/wrong/", f"{console[:-2]}/inbox", f"{site}/é/"):
            assert client.get(url, follow_redirects=True).status_code == 401
        assert client.get(console).status_code == 200


def test_an_operator_approves_edits_and_denies_and_another_is_told(console, user, new_page, replicas):
    front, page, other = user("refund a, b, c"), new_page(), new_page()
    for each in (page, other):
        each.goto(f"{console}inbox?owner={front.user}")
    cards = page.locator(".card")
    other.route("**/inbox*", lambda route: route.abort())
    expect(other.get_by_role("alert")).to_contain_text("The connection is lost")

    cards.nth(1).get_by_text("Edit", exact=True).click()
    cards.nth(1).locator("textarea").fill('{"amount": ')
    cards.nth(1).get_by_text("Approve as edited").click()
    expect(cards.nth(1)).to_contain_text("not valid JSON")
    cards.nth(1).locator("textarea").fill('{"amount": 9007199254740993}')
    cards.nth(0).get_by_role("button", name="Approve", exact=True).click()
    expect(cards.nth(0)).to_contain_text("Approved.")
    other.locator(".card").first.get_by_role("button", name="Deny").click()
    expect(other.locator(".card").first).to_contain_text("Someone else has already answered")

    cards.nth(2).get_by_label("Reason for denying").fill("too old")
    page.keyboard.press("Enter")
    expect(cards.nth(2)).to_contain_text("Denied.")
    cards.nth(1).get_by_text("Approve as edited").click()
    expect(page.locator("#empty")).to_be_visible()
    other.unroute("**/inbox*")
    expect(other.locator(".card").nth(2)).to_contain_text("Someone else has already answered")
    expect(other.get_by_role("alert")).to_be_empty()
    result = front.post(replicas[1])["result"]
    assert all(words in result for words in ("Paid 7.", "Paid 9007199254740993.", "too old"))


def test_a_conversation_is_live_and_is_steered_by_keyboard(console, user, new_page):
    front, page = user("refund a, b"), new_page()
    page.goto(f"{console}?owner={front.user}&state=waiting")
    page.click("td a")
    expect(page.locator("#waits tr", has_text="a person: pay")).to_have_count(2)
    page.click(".lane > summary >> nth=0")
    page.evaluate("window.confirm = () => true")

    page.get_by_role("button", name="Stop").first.press("Enter")
    expect(page.locator("#waits tr", has_text="a person: pay")).to_have_count(1)
    expect(page.locator(".lane [data-state=cancelled]")).to_have_count(2)
    page.get_by_role("button", name="Cancel the run").press("Enter")
    expect(page.locator("#state")).to_have_text("idle")
    assert "You denied it" not in page.content() and "process died" not in page.content()

    page.get_by_label("Message").fill("ask Which order?")
    page.keyboard.press("Control+Enter")
    page.get_by_label("Your answer").fill("the blue one")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".answer").last).to_contain_text("the blue one")
    assert page.locator(".lane").first.get_attribute("open") == ""


@pytest.mark.guarantee("web.text")
def test_text_stays_text_and_every_page_fits_a_phone(console, user, new_page):
    page = new_page(width=360, color_scheme="dark")
    user(f"pay {HOSTILE}\u202e", HOSTILE, "<i>&=/?#")
    user("edit", HOSTILE)

    for path in ("", "usage", "inbox", None):
        page.goto(console + path) if path is not None else page.click(".card a >> nth=0")
        if path is not None:
            page.fill("[name=owner]", HOSTILE)
            page.keyboard.press("Enter")
            page.wait_for_url("**/*owner=*")
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert HOSTILE[:30] in page.text_content("main")
        assert page.locator("main script, img, td i").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(18, 22, 29)"
        if path == "inbox":
            assert page.locator(".diff > *").all_inner_texts() == ["  one", "- two", "+ three"]
        elif path == "usage":
            assert page.locator("td").all_inner_texts()[2:] == ["2.0k", "$0.0040"]
            assert page.locator(".plot i").nth(-2).bounding_box()["height"] > 150
    assert page.inner_text(".card dd >> nth=1") == f"{HOSTILE}\\u202e"


def test_conversations_come_a_page_at_a_time(console, store_folder, new_page):
    with contextlib.closing(FileStore(store_folder)) as store:
        for number in range(70):
            store.claim(f"old-{number}", None, "many").release()
    page = new_page()
    page.goto(f"{console}?owner=many")
    seen = page.locator("td a").all_inner_texts()
    page.click("text=Older")
    expect(page.locator("td a")).to_have_count(20)
    assert len({*seen, *page.locator("td a").all_inner_texts()}) == 70
