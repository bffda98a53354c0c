"""A fault in an actor, aimed at one kind of message."""


class Aimed:
    """Harms the first such message for which `when` holds. Other messages are left to `others`."""

    def __init__(self, actor, kind, harm, others=None, when=lambda message: True):
        self.hit = False
        self._target, self._harm, self._others, self._when = (actor, kind), harm, others, when

    def harm_for(self, actor, message):
        if not self.hit and (actor, type(message)) == self._target and self._when(message):
            self.hit = True
            return self._harm
        return self._others and self._others.harm_for(actor, message)
