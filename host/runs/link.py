"""What ties a child's run to its parent."""

from typing import TYPE_CHECKING, Any

from retinue.protocol import QuestionOutcome
from retinue.runs.answer_format import AnswerFormat
from retinue.system.future import Future

if TYPE_CHECKING:
    from retinue.runs.run import Run


class Link:
    """The first run made while this is current takes it, and so is attached before its first step."""

    __slots__ = ("agent_id", "agent_type", "answer_format", "call_id", "label", "parent", "run", "used")

    def __init__(
        self,
        parent: "Run | None",
        agent_type: str,
        label: str | None,
        call_id: str,
        answer_format: AnswerFormat | None = None,
    ) -> None:
        self.parent, self.agent_type, self.label, self.call_id = parent, agent_type, label, call_id
        self.answer_format = answer_format
        self.agent_id = ""
        self.run: Run | None = None
        self.used = False

    @property
    def stopped(self) -> bool:
        """Whether a stop is known to be on its way to the child."""
        raise NotImplementedError

    def ask(self, message: str, schema: dict[str, Any] | None = None) -> Future[QuestionOutcome]:
        raise NotImplementedError
