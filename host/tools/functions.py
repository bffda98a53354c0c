"""Plain typed functions as tools."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import msgspec

from retinue.protocol import Attachment, ToolCall, ToolResult, ToolSpec
from retinue.protocol.text import describe
from retinue.runs.calls import CALL_ID
from retinue.runs.context import in_thread
from retinue.system.faults import is_fault
from retinue.tools import wording
from retinue.tools.base import each_call
from retinue.tools.later import Later, defer
from retinue.tools.results import ToolError as ToolError
from retinue.tools.results import as_result
from retinue.tools.signature import Signature, signature_of


class Tools:
    """Provides functions as tools, each declared by its name, docstring and parameter types.

    A sync function runs on a thread. The calls of one batch run side by side. A call that a crash cut
    short is run again only if its tool is named in `safe_to_repeat`.
    """

    _keyless = False  # a subclass sets this if none of its functions reads `call_key`

    def __init__(self, *functions: Callable[..., Any], safe_to_repeat: Iterable[str] = ()) -> None:
        self._tools: dict[str, tuple[Callable[..., Any], Signature]] = {}
        for function in functions:
            signature = signature_of(function)
            if signature.spec.name in self._tools:
                raise ValueError(f"Two tools are named {signature.spec.name}.")
            self._tools[signature.spec.name] = (function, signature)
        for name in [safe_to_repeat] if isinstance(safe_to_repeat, str) else safe_to_repeat:
            if name not in self._tools:
                raise ValueError(f"safe_to_repeat names {name!r}, which is none of these tools.")
            function, signature = self._tools[name]
            spec = msgspec.structs.replace(signature.spec, safe_to_repeat=True, keyless=self._keyless)
            self._tools[name] = (function, signature._replace(spec=spec))

    async def tools_for_llm(self) -> list[ToolSpec]:
        return [signature.spec for _, signature in self._tools.values()]

    async def execute_tool_calls(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        return await each_call(self._execute, calls)

    async def _execute(self, call: ToolCall) -> ToolResult:
        is_error = True
        attachments: list[Attachment] = []
        CALL_ID.set(call.id)
        try:
            if isinstance(value := await self._call(call), Later):
                defer(call.id, value)
                return ToolResult(call.id, "")
            text, attachments = as_result(call.name, value)
            is_error = False
        except ToolError as error:
            text = str(error)
        except BaseException as error:
            if not is_fault(error):
                raise
            text = wording.tool_failed(call.name, describe(error))
        if not text.isascii():  # lone surrogates, as in file names, can be neither stored nor sent
            text = text.encode(errors="replace").decode()
        return ToolResult(call.id, text, is_error, tuple(attachments))

    async def _call(self, call: ToolCall) -> object:
        if call.name not in self._tools:
            raise ToolError(wording.unknown_tool(call.name, self._tools))
        function, signature = self._tools[call.name]
        try:
            positional, named = signature.decode(call.arguments)
        except msgspec.DecodeError as error:
            cause = str(error) if isinstance(error, msgspec.ValidationError) else wording.not_json(error)
            parameters = signature.spec.parameters["properties"]
            raise ToolError(wording.bad_arguments(call.name, cause, parameters)) from None
        if signature.is_async:
            return await function(*positional, **named)
        value = await in_thread(partial(function, *positional, **named))
        # A sync decorator around an async function hands back the coroutine.
        return await value if inspect.isawaitable(value) else value
