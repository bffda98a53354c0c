"""What binds one conversation. It is stored, and what cannot be stored is stored as a need."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from retinue.agent_loop.opening import OUTPUT_RETRIES
from retinue.backends import ConfigurationError
from retinue.hosting.agents.models import Model, listed
from retinue.hosting.agents.tree import Setup, Terms
from retinue.protocol import records as r
from retinue.protocol.limits import check_prompt
from retinue.runs.answer_format import AnswerFormat
from retinue.runs.budget import Budget
from retinue.tools.approvals import PermissionHandler, leave_for_later

_NOT_OPTIONS = ("id", "owner", "keep_running")


@dataclass(frozen=True, kw_only=True, slots=True)
class Given:
    """These are the options that the application has given in this process. `None` leaves one as it is."""

    deps: Any = None
    budget: Budget | None = None
    instructions: str | None = None
    model: Model | Sequence[Model] | None = None
    allow: Iterable[str] | None = None
    deny: Iterable[str] | None = None
    on_permission: PermissionHandler | None = None
    output: Any = None  # it is made into an `AnswerFormat`
    is_strangers: bool | None = None  # if so, its stored options grant nothing and choose no model

    def __post_init__(self) -> None:
        check_budget("budget", self.budget)
        check_callback(self.on_permission)
        if self.instructions is not None:
            check_prompt(self.instructions, "instructions")
        if not isinstance(self.output, AnswerFormat | None):
            object.__setattr__(self, "output", AnswerFormat(self.output, OUTPUT_RETRIES))
        for name in ("allow", "deny"):
            if (rules := getattr(self, name)) is not None:
                object.__setattr__(self, name, (rules,) if rules and isinstance(rules, str) else tuple(rules))

    @classmethod
    def prepared(cls, options: Mapping[str, Any] | None) -> "Given":
        """Reads what `prepare` gave, which may be all that the application passes to `conversation`."""
        if not isinstance(options, Mapping | None):
            raise TypeError(f"prepare must give a dict of options or None, not {type(options).__name__}")
        given = {name: value for name, value in (options or {}).items() if name not in _NOT_OPTIONS}
        if unknown := given.keys() - cls.__slots__:
            raise TypeError(f"prepare gave {unknown.pop()!r}, which is not an option of a conversation")
        return cls(**given)

    def __or__(self, later: "Given") -> "Given":
        changes = {name: value for name in later.__slots__ if (value := getattr(later, name)) is not None}
        return dataclasses.replace(self, **changes) if changes else self

    @property
    def _specs(self) -> tuple[str, ...] | None:
        """Gives the models as specs, or no specs if there is a backend object among them."""
        if self.model is None:
            return None
        specs = tuple(each for each in listed(self.model) if isinstance(each, str))
        return specs if len(specs) == len(listed(self.model)) else ()

    @property
    def of_terms(self) -> object:
        """Gives the options that `terms_of` reads, so that a change of them can be noticed."""
        return self.deps is None, self.model, self.on_permission, self.is_strangers

    @property
    def has_objects(self) -> bool:
        """Whether it has something that no record can hold."""
        return self._specs == () or not (self.deps is self.on_permission is self.output is None)

    def checked(self, setup: Setup) -> r.Options | None:
        """Gives the options as a record, if there are any. It raises for a rule or a spec that is wrong."""
        if self.allow or self.deny:
            setup.settings.given_rules(self.allow or (), self.deny or ())
        if self.model is not None:
            setup.models.given(self.model)
        record = r.Options(
            allow=None if self.allow is None else tuple(self.allow),
            deny=None if self.deny is None else tuple(self.deny),
            budget=dataclasses.asdict(self.budget) if self.budget else None,
            instructions=self.instructions,
            model=self._specs,
            output=self.output and r.AnswerType(self.output.schema, self.output.validates),
            needs_deps=self.deps is not None,
            has_person=self.on_permission is not None,
        )
        return None if record == r.Options() else record


def terms_of(setup: Setup, stored: r.Options, given: Given) -> tuple[Terms, list[str]]:
    """Gives the host's terms under the stored options, and the needs that this process cannot meet."""
    terms, lacking = setup.terms, []
    if given.is_strangers:
        stored = replace(stored, allow=None, model=None)
    if stored.needs_deps and given.deps is None:
        lacking.append("its deps")
    if stored.allow or stored.deny:
        own = terms.given_rules | setup.settings.given_rules(stored.allow or (), stored.deny or ())
        terms = terms._replace(given_rules=own, rules=setup.settings.rules(own))
    if stored.model:
        try:
            terms = terms._replace(backends=setup.models.given(stored.model))
        except ConfigurationError as error:
            lacking.append(f"its model ({error})")
    elif stored.model is not None and given.model is not None:
        terms = terms._replace(backends=setup.models.given(given.model))
    elif stored.model is not None:
        lacking.append("its own backend, as model")
    terms = terms._replace(
        instructions=terms.instructions if stored.instructions is None else stored.instructions,
        budget=terms.budget if stored.budget is None else Budget(**stored.budget),
        has_own_model=stored.model is not None,
        is_strangers=bool(given.is_strangers),
        prompt=given.on_permission or terms.prompt or (leave_for_later if stored.has_person else None),
    )
    return terms, lacking


def check_budget(name: str, budget: object) -> None:
    if not isinstance(budget, Budget | None):
        raise TypeError(f"{name} must be a Budget, such as Budget(max_total_tokens=100_000)")


def check_callback(on_permission: object) -> None:
    if on_permission is not None and not callable(on_permission):
        raise TypeError(f"on_permission must be a function, not {on_permission!r}.")
