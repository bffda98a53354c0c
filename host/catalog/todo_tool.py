"""The `todo_write` tool. The list lives in the call's arguments, so the transcript is its only state."""

from typing import Annotated, Literal

import msgspec

from retinue.catalog import wording

MAX_TODOS = 200


class Todo(msgspec.Struct):
    content: Annotated[str, msgspec.Meta(min_length=1)]
    status: Literal["pending", "in_progress", "completed"] = "pending"


async def todo_write(todos: Annotated[list[Todo], msgspec.Meta(max_length=MAX_TODOS)]) -> str:
    """Keep a checklist for a job of several steps. Give the whole list each time."""
    return wording.todos(
        [(todo.status, todo.content) for todo in todos if todo.status != "completed"], len(todos)
    )
