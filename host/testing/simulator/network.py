"""The simulator's transport: one first-in, first-out channel for each sender and receiver."""

from collections import deque
from collections.abc import Sequence

from retinue.actors import four_actors
from retinue.actors.logic import Logic
from retinue.protocol.messages import ActorMessage, Address

Channel = tuple[Address, Address]
Post = Sequence[ActorMessage]
DEATH_NOTICE: Post = ()


class Network:
    """A channel holds posts, as a mailbox does. With `singly`, each message is a post of its own."""

    def __init__(self, singly: bool = False) -> None:
        self.actors = {logic.address: logic for logic in four_actors()}
        self.channels: dict[Channel, deque[Post]] = {}
        self._dead: set[Address] = set()
        self._stopped = False
        self._singly = singly

    def start(self, address: Address) -> None:
        self._dead.discard(address)

    def post(self, receiver: Address, messages: list[ActorMessage]) -> None:
        self._send("host", receiver, messages)

    def stop(self) -> None:
        self._stopped = True
        self.channels.clear()

    def join(self, timeout: float) -> None:
        pass

    def take(self, channel: Channel) -> Post:
        queue = self.channels[channel]
        post = queue.popleft()
        if not queue:
            del self.channels[channel]
        return post

    def send_outbox(self, logic: Logic) -> None:
        for receiver, messages in logic.take_outbox().items():
            self._send(logic.address, receiver, messages)

    def open_channels(self) -> list[Channel]:
        if not self._dead:
            return list(self.channels)
        return [channel for channel in self.channels if channel[1] not in self._dead]

    def kill(self, channel: Channel, unhandled: Post) -> None:
        """As when the receiver's thread dies: its mail waits, and the host hears of it after all that it
        sent.
        """
        address = channel[1]
        self.send_outbox(self.actors[address])
        self._dead.add(address)
        self.channels.setdefault(channel, deque()).appendleft(unhandled)
        self.channels.setdefault((address, "host"), deque()).append(DEATH_NOTICE)

    def _send(self, sender: Address, receiver: Address, messages: list[ActorMessage]) -> None:
        if not self._stopped:
            posts = [(message,) for message in messages] if self._singly else [messages]
            self.channels.setdefault((sender, receiver), deque()).extend(posts)
