"""`Rules`: whether a call runs, asks or is refused. It prompts nobody and keeps no grants."""

import copy
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Literal, NamedTuple

from retinue.protocol import ToolCall
from retinue.protocol.names import ASK_USER, DELEGATING, READ_OVERFLOW, READING
from retinue.tools.rules_paths import path_restricted, restricted_patterns
from retinue.tools.rules_subjects import subject_of
from retinue.tools.rules_syntax import Rule, our_spelling, read_rule, read_rules

Verdict = Literal["allow", "ask", "deny"]
Folder = str | os.PathLike[str]

RUN_BY_DEFAULT = frozenset({*READING, *DELEGATING, ASK_USER, READ_OVERFLOW, "skill", "todo_write"})
_STRICTNESS = (None, "allow", "ask", "deny")
_REMEMBERED_TOOLS = 4096  # a model can make up any number of names


class Judgement(NamedTuple):
    """What the rules say of a call. With "ask", a prompt shows `rules`, and "always" grants them.

    `why` is given if no allow rule could spare the prompt.
    """

    verdict: Verdict
    rules: tuple[str, ...] = ()
    why: str = ""


_ALLOWED, _DENIED = Judgement("allow"), Judgement("deny")


class _Layer(NamedTuple):
    allow: list[Rule]
    deny: list[Rule]
    ask: list[Rule]
    only: list[Rule]


class _Terms(NamedTuple):
    """This is what holds for one tool: the verdict on its name, and the rules that name its arguments."""

    verdict: Verdict
    allow: list[Rule]
    deny: list[Rule]
    ask: list[Rule]
    only: list[Rule]


class Rules:
    """Rules are an immutable value. The first of these that applies decides:

    1. A `deny` rule refuses. So does `only`, for a call that fits none of its rules about that tool.
    2. An `ask` rule with an argument asks, whatever was granted.
    3. Among the other `allow` and `ask` rules the more specific wins, and `ask` wins a tie.
    4. `default`; without one, reading and delegating run and the rest ask.

    A grant then turns "ask" into "allow". Without `prompts`, nobody may be asked about the rest.
    Paths start at `root`, and those written `/path` at `project`. Both default to the root given to `judge`.
    """

    def __init__(
        self,
        allow: Iterable[str] = (),
        deny: Iterable[str] = (),
        ask: Iterable[str] = (),
        default: Verdict | None = None,
        *,
        only: Iterable[str] = (),
        prompts: bool = True,
        root: Path | None = None,
        project: Path | None = None,
    ) -> None:
        if default not in _STRICTNESS:
            raise ValueError(f"default must be 'allow', 'ask' or 'deny', not {default!r}.")
        lists = (
            [rule._replace(root=root, project=project) for rule in read_rules(option, given)]
            for option, given in zip(_Layer._fields, (allow, deny, ask, only), strict=True)
        )
        self._layers: tuple[_Layer, ...] = (_Layer(*lists),)
        self._limits: tuple[Rules, ...] = ()
        self._default, self._prompts = default, prompts
        self._terms: dict[str, _Terms] = {}

    def __or__(self, other: "Rules") -> "Rules":
        """Joins rules. What either allows runs, unless the other denies it or has an `ask` rule for it."""
        joined = Rules(default=max(self._default, other._default, key=_STRICTNESS.index))
        joined._layers, joined._limits = self._layers + other._layers, self._limits + other._limits
        joined._prompts = self._prompts and other._prompts
        return joined

    def by_default(self, grants: "Rules") -> "Rules":
        """Gives these with `grants` added, unless a `default` decides the calls that no rule covers."""
        return self if self._default else self | grants

    def narrowed(self, limit: "Rules | None") -> "Rules":
        """Adds a limit. The stricter verdict of the two holds, so `limit` can grant nothing."""
        if limit is None:
            return self
        narrowed: Rules = copy.copy(self)
        narrowed._limits = (*self._limits, limit)
        return narrowed

    def binding(self, bind: Mapping[str, str]) -> "Rules":
        """Lets a rule about a whole name, such as `WebSearch`, cover the tool that the name is bound to."""

        def bound(rule: Rule) -> Rule:
            named = (tool for name, tool in bind.items() if our_spelling(name) in rule.tools)
            return rule if rule.argument else rule._replace(tools=(*rule.tools, *named))

        if not bind:
            return self
        rules = Rules(default=self._default, prompts=self._prompts)
        rules._layers = tuple(_Layer(*([*map(bound, each)] for each in layer)) for layer in self._layers)
        rules._limits = tuple(limit.binding(bind) for limit in self._limits)
        return rules

    def judge(self, call: ToolCall, *, grants: Collection[str] = (), root: Folder = ".") -> Judgement:
        """Judges a call. `root` is the calling agent's, which may be a worktree."""
        judgement = self._judge_alone(call, grants, root)
        if not self._limits:
            return judgement
        each = [judgement, *(limit.judge(call, grants=grants, root=root) for limit in self._limits)]
        asking = [rules for verdict, rules, _ in each if verdict == "ask"]
        if _DENIED in each:
            return _DENIED
        if not asking:
            return _ALLOWED
        return Judgement("ask", tuple(dict.fromkeys(sum(asking, ()))) if all(asking) else ())

    def hides(self, tool: str) -> bool:
        """Whether every call to the tool is refused, so that a model need not hear of it."""
        terms = self._terms_for(tool)
        refused = terms.verdict == "deny" and not (terms.allow or terms.ask)
        return refused or any(limit.hides(tool) for limit in self._limits)

    def denies_path(self, path: Folder, root: Folder = ".") -> bool:
        """Whether a `Read` rule denies an absolute path. The caller resolves the links in both."""
        return path_restricted(self._restrictions("read_file")[0], os.fspath(path), os.fspath(root))

    def asks_path(self, path: Folder, root: Folder = ".") -> bool:
        """Whether a `Read` rule asks about it, so that a search of its folder must leave it out."""
        return path_restricted(self._restrictions("read_file")[1], os.fspath(path), os.fspath(root))

    def guarded_paths(self, tool: str, root: Folder) -> set[str]:
        """Gives absolute glob patterns for all that this file tool is denied or must ask about."""
        deny, ask = self._restrictions(tool)
        return {each for rule in deny + ask for each in restricted_patterns(rule, os.fspath(root))}

    def guards_paths(self, tool: str = "edit_file") -> bool:
        """Whether a rule restricts the tool by path. The default stands for all, since `Read` binds edits."""
        return any(self._restrictions(tool))

    @contextmanager
    def in_force(self, approved: Iterable[ToolCall] = ()) -> Iterator[None]:
        """Surrounds running calls, so that any `Workspace` inside keeps to the rules about paths.

        `approved` are the commands among the calls that a person has just agreed to.
        """
        token = IN_FORCE.set((*IN_FORCE.get(), self) if self.guards_paths() else IN_FORCE.get())
        approval = APPROVED.set(tuple(approved))
        try:
            yield
        finally:
            with suppress(ValueError):  # an abandoned call is collected in some other context
                APPROVED.reset(approval)
                IN_FORCE.reset(token)

    def names_in_allow(self, tool: str) -> bool:
        return any(tool in rule.tools for layer in self._layers for rule in layer.allow)

    def unmatched(self, tools: Iterable[str]) -> list[str]:
        """Lists the rules that are about none of these tools. A final `*` stands for unknown tools."""
        names = list(tools)
        prefixes = tuple(name[:-1] for name in names if name.endswith("*"))
        rules = (rule for layer in self._layers for listed in layer for rule in listed)
        doubtful = (rule for rule in rules if not any(tool.startswith(prefixes) for tool in rule.tools))
        return list(dict.fromkeys(r.written for r in doubtful if not any(map(r.specificity, names))))

    def may_prompt(self) -> bool:
        return self._prompts and all(limit.may_prompt() for limit in self._limits)

    def _judge_alone(self, call: ToolCall, grants: Collection[str], root: Folder) -> Judgement:
        verdict, allow, deny, ask, only = self._terms_for(call.name)
        if verdict == "ask" and call.name in grants:
            verdict = "allow"
        if verdict == "allow" and not (deny or ask or only):
            return _ALLOWED
        if verdict == "deny" and not (allow or ask):
            return _DENIED
        subject = subject_of(call, root)
        if subject.restricted_by(deny) or (only and subject.lacking(only)):
            return _DENIED
        if subject.restricted_by(ask):
            return Judgement("ask")
        if verdict == "deny":
            return _DENIED if subject.lacking(allow) else _ALLOWED
        if (deny or ask) and not subject.understood:
            return Judgement("ask")
        if verdict == "allow":
            return _ALLOWED
        granted = [rule for each in grants if (rule := read_rule(each)) and call.name in rule.tools]
        lacking = subject.lacking(allow + [rule for rule in granted if rule.argument])
        return Judgement("ask", lacking) if lacking else _ALLOWED

    def _restrictions(self, tool: str) -> tuple[list[Rule], list[Rule]]:
        """Gives the `deny` and `ask` rules that name an argument of the tool, with those of the limits."""
        _, _, deny, ask, _ = self._terms_for(tool)
        for limit in self._limits:
            more_deny, more_ask = Rules._restrictions(limit, tool)
            deny, ask = deny + more_deny, ask + more_ask
        return deny, ask

    def _terms_for(self, tool: str) -> _Terms:
        if (terms := self._terms.get(tool)) is None:
            terms = self._work_out(tool)
            if len(self._terms) < _REMEMBERED_TOOLS:
                self._terms[tool] = terms
        return terms

    def _work_out(self, tool: str) -> _Terms:
        def by_name(rules: list[Rule]) -> int:
            return max((rule.specificity(tool) for rule in rules if rule.argument is None), default=0)

        def by_argument(lists: Iterable[list[Rule]]) -> list[Rule]:
            return [rule for rules in lists for rule in rules if rule.argument and tool in rule.tools]

        layers = self._layers
        deny = by_argument(layer.deny for layer in layers)
        if any(by_name(layer.deny) for layer in layers):
            return _Terms("deny", [], deny, [], [])
        allow = by_argument(layer.allow for layer in layers)
        verdict: Verdict = self._default or ("allow" if tool in RUN_BY_DEFAULT else "ask")
        if asking := [layer for layer in layers if by_name(layer.ask) >= max(by_name(layer.allow), 1)]:
            # Only the layer that asks can make exceptions to that.
            verdict, allow = "ask", by_argument([asking[0].allow]) if len(asking) == 1 else []
        elif any(by_name(layer.allow) for layer in layers):
            verdict = "allow"
        only = by_argument(layer.only for layer in layers if not by_name(layer.only))
        return _Terms(verdict, allow, deny, by_argument(layer.ask for layer in layers), only)


IN_FORCE: ContextVar[tuple[Rules, ...]] = ContextVar("retinue_rules", default=())
APPROVED: ContextVar[tuple[ToolCall, ...]] = ContextVar("retinue_approved", default=())
