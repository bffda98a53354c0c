"""The four actors' logic, and the pykka shell that hosts it."""

from retinue.actors.broker import QuestionBroker
from retinue.actors.bus import CompletionBus
from retinue.actors.composer import Composer
from retinue.actors.logic import Logic
from retinue.actors.supervisor import ChildSupervisor


def four_actors() -> list[Logic]:
    return [Composer(), ChildSupervisor(), QuestionBroker(), CompletionBus()]
