"""The timeline in a browser."""

import pytest

from retinue.display import timeline

from support.past import called, denied, returned, spawned, tree, turn

pytestmark = pytest.mark.browser
HOSTILE = '"><script>alert(1)</script><img src=x onerror=alert(2)>'
ARABIC = "أين طلبي رقم 7؟"
BUSY = called(c=("bash", {}))


@pytest.fixture
def address(tmp_path):
    leaves = {f"{parent}{n}": turn() for parent in "ab" for n in range(14)}
    leaves["b3"] = turn(outcome="failed", detail=HOSTILE)
    leaves["a5"] = turn(called(c=("bash", {HOSTILE: "x" * 500})), returned("c", "Not today", is_error=True))
    middles = {parent: turn(*(spawned(f"{parent}{n}") for n in range(14))) for parent in "ab"}
    start = called(c=("agent", {"prompt": HOSTILE})), spawned("a", "c"), spawned("b")
    main = turn(
        *start, denied("a5", "bash", {HOSTILE: "x" * 500}), returned("c"), prompt=ARABIC, answer="y" * 500
    )
    (file := tmp_path / "page.html").write_text(timeline.page(tree(main=main, **middles, **leaves), HOSTILE))
    return file.as_uri()


@pytest.mark.guarantee("web.text")
def test_a_problem_leads_to_its_place_and_a_call_to_its_child_and_back(new_page, address):
    page, fetched = new_page(), []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(address)
    result = page.locator("pre", has_text="Not today")
    assert HOSTILE in page.inner_text("#problems") and not result.is_visible()

    page.click("#problems >> text=a5")
    assert result.is_visible() and 0 < result.bounding_box()["y"] < 800
    page.locator("[id='main/a/a5'] > p > a").click()
    page.locator("[id='main/a'] > p > a").click()
    assert page.inner_text(":target dd") == HOSTILE
    page.click(":target a")
    assert page.get_attribute(":target", "id") == "main/a"
    assert fetched == [address] and page.locator("script, img").count() == 0


def test_on_a_phone_nothing_overflows_and_arabic_runs_from_the_right(new_page, address):
    page = new_page(width=360)
    page.goto(address)
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")

    assert page.evaluate("document.documentElement.scrollWidth") == 360
    directions = page.locator(".prose").evaluate_all(
        "all => all.map(each => getComputedStyle(each).direction)"
    )
    assert directions == ["rtl", "ltr"]


def test_a_large_tree_is_built_as_it_is_opened(new_page, tmp_path):
    children = {f"w{n}": turn(BUSY, returned("c")) for n in range(700)}
    children["below600"] = turn(outcome="failed", detail="out of cheese")
    children["w600"] = turn(spawned("below600"))
    main = turn(*(spawned(f"w{n}") for n in range(700)))
    (file := tmp_path / "page.html").write_text(timeline.page(tree(main=main, **children), "s"))
    page = new_page()
    page.goto(file.as_uri())
    assert page.locator(".lane").count() == 1

    page.click("text=children 51 to 100")
    page.locator(".lane", has_text="w99").wait_for()
    page.click("#problems >> text=below600")
    page.locator(":target", has_text="out of cheese").wait_for()
    assert 0 < page.locator(":target").bounding_box()["y"] < 800
