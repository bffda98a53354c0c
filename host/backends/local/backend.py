"""`local:REPO`: a Hugging Face model on this machine, with no server to set up. The engine is mistral.rs."""

import asyncio
import functools
import importlib.util
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from retinue.backends import wording
from retinue.backends.base import BackendError, tell
from retinue.backends.loading import of_this_loop
from retinue.backends.local.engine import Engine, Event
from retinue.backends.prices import Rates
from retinue.backends.reply.reader import meaning
from retinue.backends.request.declarations import Declarations
from retinue.backends.request.encoding import encode
from retinue.backends.request.history import tidy, unseen
from retinue.backends.settings import ConfigurationError
from retinue.protocol import Message, Reply, Request, Spent

# The engine's other fields make it run code or search the web, outside our permission rules.
_DEFAULTS: dict[str, Any] = {
    "quantization": "Q4K",
    "context_window": 8192,
    "max_tokens": 2048,
    "enable_thinking": False,
    "temperature": 0,
    **dict.fromkeys(
        ("top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
    ),
}
_ANY_ID = re.compile(r".+")


class Local:
    """Runs `model`, which is a repository on Hugging Face, or a folder with the same files."""

    local = priced = True
    toolset = "small"

    def __init__(
        self, model: str, *, options: Mapping[str, Any] | None = None, price: Sequence[float] | None = None
    ) -> None:
        self.model = model.strip()
        if not self.model:
            raise ConfigurationError("the model has no name: set it, as in local:HuggingFaceTB/SmolLM3-3B")
        if unknown := sorted(set(options or ()) - _DEFAULTS.keys()):
            raise ConfigurationError(
                f"local: has no option {unknown[0]!r}: choose from {', '.join(_DEFAULTS)}"
            )
        self._fields = {
            key: value for key, value in {**_DEFAULTS, **(options or {})}.items() if value is not None
        }
        self._quantization = str(self._fields.pop("quantization", ""))
        if not re.fullmatch(r"\w+", self._quantization):
            raise ConfigurationError("set quantization to one of the engine's types, such as Q4K or Q8_0")
        window = self._fields.pop("context_window", None)
        if type(window) is not int or window < 1:
            raise ConfigurationError(f"set context_window to a number of tokens, not {window!r}")
        self.context_window: int = window
        self._rates = Rates.given((0, 0) if price is None else price)
        self._declarations = Declarations(self.name, strict=False)
        self._engines: dict[asyncio.AbstractEventLoop, Engine] = {}
        if not all(map(importlib.util.find_spec, ("mistralrs", "huggingface_hub", "psutil"))):
            raise ConfigurationError(
                "local: needs an extra. In Retinue's source, run: pip install '.[local]'"
            )

    @property
    def name(self) -> str:
        return f"local:{self.model}"

    async def load(self, on_progress: Callable[[str], None] | None = None) -> None:
        """Downloads and loads the model now, as the first request otherwise does. Raises `BackendError`."""
        engine = self._engine()
        async with engine.turn:
            await self._load(engine, on_progress or functools.partial(tell, "info"))

    async def aclose(self) -> None:
        """Frees the model's memory. A later request loads it again."""
        if engine := self._engines.pop(asyncio.get_running_loop(), None):
            await engine.stop()

    async def complete(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        text: list[str] = []

        def on_progress(message: str) -> None:
            on_text("")
            tell("info", message)

        def on_event(event: Event) -> None:
            text.append(event.text)
            on_text(event.text)

        fields = {"messages": self._messages(request), **self._fields}
        engine = self._engine()
        async with engine.turn:
            await self._load(engine, on_progress)
            end = await engine.ask(fields, on_event)
        spent = Spent(input_tokens=end.input_tokens, output_tokens=end.output_tokens)
        spent = replace(spent, cost=self._rates.cost(spent))
        finish = meaning(end.finish_reason or "error")
        if finish not in ("whole", "truncated"):
            reason = end.finish_reason or "no finish signal"
            raise BackendError(
                f"{self.name} gave no whole answer ({reason})", kind="transient", spent=spent, down=False
            )
        capped = finish == "truncated" or end.output_tokens == self._fields.get("max_tokens", -1)
        return Reply("".join(text), spent=spent, truncated=capped)

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def _messages(self, request: Request) -> list[dict[str, str]]:
        """Puts the tools in the instructions. The loop then reads calls from the text.

        The engine's own layout is half as long again, and with it a small model picks the wrong tool.
        """
        messages = [_message(message) for message in tidy(map(unseen, request.messages), _ANY_ID)]
        if tools := [encode(tool._asdict()).decode() for tool in self._declarations.of(request.tools)]:
            system = [messages.pop(0)["content"]] if messages and messages[0]["role"] == "system" else []
            content = "\n\n".join([*system, wording.tool_listing(tools)])
            messages.insert(0, {"role": "system", "content": content})
        return messages

    def _engine(self) -> Engine:
        return of_this_loop(self._engines, lambda: Engine(self.name, self.model, self._quantization))

    async def _load(self, engine: Engine, on_progress: Callable[[str], None]) -> None:
        await engine.load(on_progress)
        self.context_window = min(self.context_window, engine.window or self.context_window)


def _message(message: Message) -> dict[str, str]:
    """Writes past calls in the text, since the engine gives the model's template nothing else."""
    calls = [wording.written_call(call.name, call.arguments) for call in message.tool_calls]
    return {"role": message.role, "content": "\n".join(filter(None, [message.content, *calls]))}
