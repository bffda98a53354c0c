"""Headless Chromium. These tests run only in `make test-browser`."""

import os
import shutil

import pytest

from support.front_end import serving


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    if not path:
        pytest.fail("chromium is not on the PATH: install it (apt-get install chromium), or set CHROMIUM")
    offline = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=["--disable-gpu", "--no-first-run", *offline]
        )


@pytest.fixture
def new_page(browser):
    """A page that opens a dialog, breaks its content policy or has an error in its script fails the test."""
    contexts, faults = [], []

    def new_page(width=1200, **options):
        contexts.append(browser.new_context(viewport={"width": width, "height": 800}, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(15_000)
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        return page

    yield new_page
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture(scope="session")
def store_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="session")
def replicas(store_folder):
    """The addresses of two processes that serve one store."""
    with (
        serving("-m", "support.desk", store_folder) as one,
        serving("-m", "support.desk", store_folder) as other,
    ):
        yield one.url, other.url
