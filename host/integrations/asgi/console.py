"""The operators' console. A page is made from the store alone, and its script fetches it again and again."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, NamedTuple, get_args
from urllib.parse import quote, urlencode

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from retinue.display.markup import script_hash, templates
from retinue.display.stored import read_stored
from retinue.display.timeline import Paging, Timeline
from retinue.display.tree import Node
from retinue.hosting.conversations.chat import Chat
from retinue.hosting.conversations.looking import status_of
from retinue.hosting.host import Host
from retinue.integrations.asgi import inputs
from retinue.integrations.asgi.guard import OPERATOR, visitor_of
from retinue.protocol import Spent, Status
from retinue.stores.base import DailyUsage, NotFound, State, Store, Stored, StoreUnreachable, TranscriptError
from retinue.system.handle import core_of
from retinue.system.threads import on_store_thread
from retinue.tools.approvals import PermissionRequest, open_prompts

_PAGE, _INBOX_PAGE = 50, 20  # conversations
_AGENTS_READ = 100  # for one page. The others have links to pages of their own.
_DAYS, _OWNERS_PLOTTED = 30, 5


class _Asked(NamedTuple):
    since: float
    prompt: PermissionRequest
    owner: str | None


class _Present(NamedTuple):
    """This is a conversation as it is about to be, with its mail entered."""

    stored: Stored
    status: Status
    asked: list[_Asked]
    unread: list[str]


class _Act(inputs.Body):
    """What an operator does. `target` is the id of the prompt or the agent, or the key of the message."""

    action: Literal["send", "answer", "stop", "cancel", "retry"]
    target: str = ""
    text: str = ""
    payload: Any = None


class Console:
    def __init__(self, host: Host, store: Store) -> None:
        self._host, self._store = host, store
        self._headers = {
            "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
            f"script-src '{script_hash('console.js')}'; connect-src 'self'; form-action 'self'; "
            "base-uri 'none'; frame-ancestors 'none'",
            "Cache-Control": "no-store",
            "Referrer-Policy": "same-origin",
        }

    async def conversations(self, request: Request) -> Response:
        query = _query(request)
        if (state := query.get("state")) not in (None, *get_args(State)):
            raise HTTPException(422, f"a state is one of {', '.join(get_args(State))}")
        rows, onward = await self._page(query, _PAGE, states=state and [state])
        return await self._show(request, "conversations", rows=rows, onward=onward, states=get_args(State))

    async def inbox(self, request: Request) -> Response:
        rows, onward = await self._page(_query(request), _INBOX_PAGE, asking=True)
        asked, unreadable = [], []
        for stored in rows:
            try:
                async with self._open(stored.id) as chat:
                    asked += (await _present(chat)).asked
            except StoreUnreachable:
                raise
            except TranscriptError as error:  # one conversation must not hide the others
                unreadable.append(str(error))
        asked.sort(key=lambda each: each.since)
        return await self._show(request, "inbox", asked=asked, unreadable=unreadable, onward=onward)

    async def conversation(self, request: Request) -> Response:
        query = _query(request)
        id = inputs.checked_id(query.get("id", ""))
        path = tuple(filter(None, query.get("agent", "").split("/")))
        first, part = _number(query, "first") or 0, _number(query, "part")
        stored = await on_store_thread(self._store.find, id)
        if stored and stored.state == "idle":  # it has no mail and waits for nothing, so one reading will do
            present = _Present(stored, Status("idle"), [], [])
        else:
            async with self._open(id) as chat:
                present = await _present(chat)

        def address(node: Node, first: int, part: int | None) -> str:
            place = {"id": id, "agent": "/".join(node.path), "first": first or "", "part": part}
            return "?" + urlencode({name: value for name, value in place.items() if value not in ("", None)})

        def read() -> Timeline:
            live = present.status.state in ("working", "waiting", "blocked")
            recording = read_stored(self._store, id, live=live, wanted=_one_page(path, first))
            present.unread[:] = present.unread or recording.unread
            for name in path:
                if name not in recording.root.children:
                    raise HTTPException(404, "the conversation has no such agent")
                recording.root = recording.root.children[name]
            return Timeline(recording, Paging(address, part))

        timeline = await on_store_thread(read)
        return await self._show(request, "conversation", it=present, timeline=timeline)

    async def act(self, request: Request) -> Response:
        id = inputs.checked_id(_query(request).get("id", ""))
        act = _Act.model_validate_json(await request.body())
        if await on_store_thread(self._store.find, id) is None:
            raise NotFound(id)
        async with self._open(id) as chat:
            if objection := await _do(chat, act):
                raise HTTPException(409, objection)
        return Response(status_code=204)

    async def usage(self, request: Request) -> Response:
        owner, today = _query(request).get("owner"), datetime.now(UTC).replace(hour=0, minute=0, second=0)
        days = [today - timedelta(back) for back in reversed(range(_DAYS))]

        def read() -> dict[str, Any]:
            rows = self._store.daily_usage(owner=owner, since=days[0].timestamp())
            return _plotted(rows, [str(day.date()) for day in days])

        return await self._show(request, "usage", **await on_store_thread(read))

    def _open(self, id: str) -> Chat:
        return self._host.conversation(id=id, keep_running=True)

    async def _page(self, query: dict[str, str], size: int, **which: Any) -> tuple[list[Stored], str]:
        """Gives a page of conversations, and the address of the next, if there is one."""
        which |= {"owner": query.get("owner"), "after": query.get("after"), "limit": size + 1}
        try:
            rows = await on_store_thread(self._store.conversations, **which)
        except TranscriptError as error:
            if isinstance(error, StoreUnreachable) or "after" not in query:
                raise
            raise HTTPException(422, str(error)) from None
        return rows[:size], f"?{urlencode({**query, 'after': rows[size - 1].cursor})}" if rows[size:] else ""

    async def _show(self, request: Request, page: str, **values: Any) -> Response:
        values.update(base=quote(request.scope.get("root_path", "")), query=_query(request), now=time.time())
        html = await on_store_thread(lambda: templates.get_template(f"{page}.html").render(values))
        return HTMLResponse(html, headers=self._headers)


def _query(request: Request) -> dict[str, str]:
    """Refuses all but operators, and gives the query. Each of the console's routes begins here."""
    if visitor_of(request) is not OPERATOR:
        raise HTTPException(403, "the console is for operators")
    query = {name: value for name, value in request.query_params.items() if value}
    if "owner" in query:
        inputs.checked_id(query["owner"], "an owner")
    return query


def _number(query: dict[str, str], name: str) -> int | None:
    if (given := query.get(name)) and not (given.isdecimal() and len(given) < 10):
        raise HTTPException(422, f"{name} must be a whole number")
    return int(given) if given else None


async def _present(chat: Chat) -> _Present:
    stored, root = await on_store_thread(core_of(chat).stored.read)
    if stored is None:
        raise NotFound(chat.id)
    status = status_of(stored, root)
    since = {wait.key: wait.since for wait in status.waits if wait.kind == "person"}
    asked = [_Asked(since[prompt.id], prompt, stored.owner) for prompt in open_prompts(root, chat.id)]
    return _Present(stored, status, asked, [posted.text for posted in root.history.inbox.values()])


async def _do(chat: Chat, act: _Act) -> str | None:
    """Does what an operator asked, and says why if that had no effect."""
    match act.action:
        case "send":
            if not act.text.strip():
                raise HTTPException(422, "the message is empty")
            with inputs.as_bad_request():
                chat.send(act.text, key=act.target or None)
        case "answer":
            prompt = next((each for each in await chat.prompts() if each.id == act.target), None)
            if not (prompt and await chat.answer(prompt.id, inputs.answer_to(prompt, act.payload))):
                return "Someone else has already answered, or the agent was stopped."
        case "stop" if not await chat.stop(act.target):
            return "That agent is not running."
        case "cancel" if not await chat.cancel():
            return "Nothing is running."
        case "retry" if not await chat.retry():
            return "It is not blocked."
    return None


def _one_page(path: tuple[str, ...], first: int) -> Callable[[Node], bool]:
    """Wants the way down to one agent, and what is nearest below it, from its child number `first` on."""
    children, read = itertools.count(), itertools.count()

    def wanted(node: Node) -> bool:
        if len(own := node.path) <= len(path):
            return own == path[: len(own)]
        is_before_first = len(own) == len(path) + 1 and next(children) < first
        return not is_before_first and next(read) < _AGENTS_READ

    return wanted


def _plotted(rows: list[DailyUsage], days: list[str]) -> dict[str, Any]:
    """Lays out a plot of cost, or of tokens if nothing has a price. Small spenders share one colour."""
    is_cost = any(row.spent.cost for row in rows)

    def size(spent: Spent) -> float:
        return (spent.cost if is_cost else spent.total_tokens) or 0

    by_owner: dict[str | None, float] = defaultdict(float)
    for row in rows:
        by_owner[row.owner] += size(row.spent)
    owners = sorted(by_owner, key=by_owner.__getitem__, reverse=True)[:_OWNERS_PLOTTED]
    columns = {day: [0.0] * (len(owners) + 1) for day in days}
    for row in rows:
        if row.day in columns:
            columns[row.day][owners.index(row.owner) if row.owner in owners else -1] += size(row.spent)
    others = ["others"] if len(by_owner) > len(owners) else []
    return {
        "rows": sorted(rows, key=lambda row: (row.day, size(row.spent)), reverse=True),
        "total": sum((row.spent for row in rows), Spent()),
        "owners": [*(owner or "no owner" for owner in owners), *others],
        "columns": columns,
        "highest": max(map(sum, columns.values())),
        "is_cost": is_cost,
    }
