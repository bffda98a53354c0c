"""The simulator's transport: one first-in, first-out channel for each sender and receiver."""

from collections import deque
from collections.abc import Sequence

from retinue.protocol.messages import ActorMessage, Address

Channel = tuple[Address, Address]


class Network:
    """A channel holds posts, as a mailbox does. With `singly`, each message is a post of its own."""

    def __init__(self, singly: bool = False) -> None:
        self.channels: dict[Channel, deque[Sequence[ActorMessage]]] = {}  # none is empty
        self.dead: set[Address] = set()  # their mail waits
        self._singly, self._stopped = singly, False

    def start(self, address: Address) -> None:
        self.dead.discard(address)

    def post(self, receiver: Address, messages: list[ActorMessage], sender: Address = "host") -> None:
        if not self._stopped:
            posts = [(message,) for message in messages] if self._singly else [messages]
            self.channels.setdefault((sender, receiver), deque()).extend(posts)

    def stop(self) -> None:
        self._stopped = True
        self.channels.clear()

    def join(self, timeout: float) -> None:
        pass

    def open_channels(self) -> list[Channel]:
        return [channel for channel in self.channels if channel[1] not in self.dead]

    def take(self, channel: Channel) -> Sequence[ActorMessage]:
        post = self.channels[channel].popleft()
        if not self.channels[channel]:
            del self.channels[channel]
        return post

    def kill(self, channel: Channel, unhandled: Sequence[ActorMessage]) -> None:
        """Ends the receiver's thread. An empty post tells the host of that, after all else that it sent."""
        self.dead.add(channel[1])
        self.channels.setdefault(channel, deque()).appendleft(unhandled)
        self.channels.setdefault((channel[1], "host"), deque()).append(())
