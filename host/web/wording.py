"""What `web_fetch` says to a model. Its description is the docstring in fetch.py."""

from retinue.protocol.text import one_line

EMPTY = "[The page has no text.]"
TOO_MANY_REDIRECTS = "The page redirects too many times."
TOO_DEEP = "The page's HTML is nested too deeply to read."


def bad_url(url: str) -> str:
    return f"'{one_line(url, 200)}' is not an http:// or https:// address without a user name."


def private(host: str) -> str:
    return (
        f"Permission denied: {host} is a private address, which the user has not allowed. Do not try again."
    )


def unreachable(cause: str) -> str:
    return f"The page could not be fetched: {one_line(cause, 300)}"


def timed_out(seconds: float) -> str:
    return f"The page did not arrive in {seconds:g} s."


def moved(url: str) -> str:
    return f"[The page redirects to another domain. To follow it, call web_fetch with {one_line(url, 4000)}]"


def not_text(kind: str) -> str:
    return f"The page is {one_line(kind, 100)}, not text."


def refused(status: int, text: str) -> str:
    return f"The server answered with status {status}. {one_line(text, 500)}".strip()


def more(offset: int) -> str:
    return f"\n[The page goes on. Call again with offset={offset}.]"


def cut(size: int) -> str:
    return f"\n[The page was cut off at {size >> 20} MiB.]"


def past_end(length: int) -> str:
    return f"The page has only {length} characters."
