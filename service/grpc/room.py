"""The memory for messages on their way in, and the queue for it."""

import asyncio
import collections
import math

from ..errors import Overloaded


class Room:
    """First come, first served. Belongs to the event loop."""

    def __init__(self, size: int, turn: int, most_waiting: float = math.inf) -> None:
        self.used = 0
        self.waiting: collections.deque[asyncio.Future[None]] = collections.deque()
        self._size, self._turn, self._most_waiting = size, turn, most_waiting

    async def take_turn(self, seconds: float | None) -> None:
        """Adds a turn's bytes to `used`, once they fit."""
        if not self.waiting and self._fits_a_turn():
            self.used += self._turn
            return
        if len(self.waiting) >= self._most_waiting:
            raise Overloaded("queue_full")
        self.waiting.append(turn := asyncio.get_running_loop().create_future())
        try:
            async with asyncio.timeout(seconds):
                await turn
        except (asyncio.CancelledError, TimeoutError) as error:
            if not turn.cancelled():  # it came at the same moment
                self.add(-self._turn)
            elif turn in self.waiting:
                self.waiting.remove(turn)
            if isinstance(error, TimeoutError):
                raise Overloaded("queue_timeout") from None
            raise

    def add(self, size: int) -> None:
        """Count memory that is taken whether it fits or not, or give some back."""
        self.used += size
        while self.waiting and self._fits_a_turn():
            if not (turn := self.waiting.popleft()).cancelled():
                self.used += self._turn
                turn.set_result(None)

    def _fits_a_turn(self) -> bool:
        return self.used + self._turn <= self._size
