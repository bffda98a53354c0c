"""The `todo_write` tool. The list lives in the call's arguments, so the transcript is its only state."""

from typing import Annotated, Literal

import msgspec

from retinue.protocol.text import one_line

MAX_TODOS = 200


class Todo(msgspec.Struct):
    content: Annotated[str, msgspec.Meta(min_length=1)]
    status: Literal["pending", "in_progress", "completed"] = "pending"


async def todo_write(todos: Annotated[list[Todo], msgspec.Meta(max_length=MAX_TODOS)]) -> str:
    """Keep a checklist for a job of several steps. Give the whole list each time."""
    left = [f"- {todo.status}: {one_line(todo.content, 200)}" for todo in todos if todo.status != "completed"]
    return "\n".join([f"{len(todos) - len(left)} of {len(todos)} done.", *left])
