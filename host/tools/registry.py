"""Providers merged into one, and one provider narrowed."""

from collections.abc import Callable, Iterable, Iterator, MutableSet, Sequence

from retinue.protocol import ToolCall, ToolResult, ToolSpec
from retinue.protocol.text import describe
from retinue.tools import wording
from retinue.tools.base import Provider, execute_safely, together


class ToolRegistry:
    """Merges the tools of several providers. The first provider to declare a name keeps it."""

    def __init__(self, *providers: Provider) -> None:
        self._providers = providers
        self._declarers: dict[str, list[int]] = {}  # by name, the places of the providers that have it
        held = [grants for p in providers if (grants := getattr(p, "grants", None)) is not None]
        if held:
            self.grants: MutableSet[str] = held[0] if len(held) == 1 else JointGrants(held)

    async def tools_for_llm(self) -> list[ToolSpec]:
        specs: list[ToolSpec] = []
        declarers: dict[str, list[int]] = {}
        for index, provider in enumerate(self._providers):
            for spec in await provider.tools_for_llm():
                if spec.name not in declarers:
                    specs.append(spec)
                declarers.setdefault(spec.name, []).append(index)
        self._declarers = declarers
        return specs

    async def execute_tool_calls(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        listing_failure = None
        if any(call.name not in self._declarers for call in calls):
            try:
                await self.tools_for_llm()
            except Exception as error:
                listing_failure = describe(error)
        results: dict[int, ToolResult] = {}
        shares: dict[int, list[int]] = {}
        for place, call in enumerate(calls):
            if call.name in self._declarers:
                shares.setdefault(self._declarers[call.name][0], []).append(place)
            elif listing_failure:
                results[place] = ToolResult(call.id, wording.tool_failed(call.name, listing_failure), True)
            else:
                results[place] = ToolResult(call.id, wording.unknown_tool(call.name, self._declarers), True)
        shares = dict(sorted(shares.items()))  # they start in the providers' order
        batches = [
            execute_safely(self._providers[owner], [calls[place] for place in places])
            for owner, places in shares.items()
        ]
        for places, answers in zip(shares.values(), await together(batches), strict=True):
            results.update(zip(places, answers, strict=True))
        return [results[place] for place in range(len(calls))]


class Filtered:
    """Only those tools of a provider whose names `allows` accepts. Others are hidden and refused."""

    def __init__(self, provider: Provider, allows: Callable[[str], bool]) -> None:
        self._provider = provider
        self._allows = allows
        if (grants := getattr(provider, "grants", None)) is not None:
            self.grants: MutableSet[str] = grants

    async def tools_for_llm(self) -> list[ToolSpec]:
        return [spec for spec in await self._provider.tools_for_llm() if self._allows(spec.name)]

    async def execute_tool_calls(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        if all(self._allows(call.name) for call in calls):
            return await execute_safely(self._provider, calls)
        try:
            known = [spec.name for spec in await self.tools_for_llm()]
        except Exception:  # the list is only advice
            known = []
        refusals = [None if self._allows(c.name) else wording.unknown_tool(c.name, known) for c in calls]
        return await execute_unrefused(self._provider, calls, refusals)


async def execute_unrefused(
    provider: Provider, calls: Sequence[ToolCall], refusals: Sequence[str | None]
) -> list[ToolResult]:
    """Gives each call with a refusal that as its error, and runs the others as one batch."""
    passed = [call for call, refusal in zip(calls, refusals, strict=True) if refusal is None]
    answers = iter(await execute_safely(provider, passed) if passed else ())
    return [
        next(answers) if refusal is None else ToolResult(call.id, refusal, True)
        for call, refusal in zip(calls, refusals, strict=True)
    ]


class JointGrants(MutableSet[str]):
    """Shows several providers' grants as one live set. What is added goes to all of them."""

    def __init__(self, parts: Sequence[MutableSet[str]]) -> None:
        self._parts = parts

    @classmethod
    def _from_iterable(cls, names: Iterable[str]) -> set[str]:  # type: ignore[override]
        return set(names)

    def __contains__(self, name: object) -> bool:
        return any(name in part for part in self._parts)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted({name for part in self._parts for name in part}))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def add(self, value: str) -> None:
        for part in self._parts:
            part.add(value)

    def discard(self, value: str) -> None:
        for part in self._parts:
            part.discard(value)

    def update(self, names: Iterable[str]) -> None:
        for name in names:
            self.add(name)
