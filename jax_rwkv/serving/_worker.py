"""Steps an engine in a thread, and hands its events to the event loop once a step.

But for `Worker._work`, all of this runs in the event loop, so it needs no lock.
"""

import asyncio
import contextlib
import itertools
import math
import threading
import time
from collections.abc import Iterator

from jax_rwkv.generation import Engine, Event, Request
from jax_rwkv.serving._metrics import Metrics
from jax_rwkv.serving._requests import Order
from jax_rwkv.serving._settings import Refusal

# Sending a chunk holds the interpreter for some 50 us, which the engine's thread needs too. Past
# this rate streams take turns, and each sends all that it has gathered.
CHUNKS_PER_SECOND = 5000
# For an idle engine's first tokens to leave, before queueing its next step takes the interpreter.
HEAD_START_SECONDS = 1.5e-3


class Ticket:
    """One HTTP request's place in the server, and the events that it has yet to send."""

    def __init__(self) -> None:
        self.requests: list[Request] = []
        self.places = 0
        self.opened = time.monotonic()
        self.has_begun = self.streams = False
        self._ended = 0
        self._events: dict[Request, list[Event]] = {}  # No longer than `max_tokens` each.
        self._refusal: Refusal | None = None
        self._changed = asyncio.Event()

    def put(self, event: Event) -> None:
        self._events.setdefault(event.request, []).append(event)
        if event.finish_reason:
            self._ended += 1
            self.wake()

    def wake(self) -> None:
        self._changed.set()

    def fail(self, refusal: Refusal) -> None:
        self._refusal = refusal
        self.wake()

    async def take(self, until_the_end: bool = False) -> dict[Request, list[Event]]:
        """Waits for events. Once all have been taken, it gives none."""
        while not self._refusal:
            if self._ended == len(self.requests) or (self._events and not until_the_end):
                events, self._events = self._events, {}
                return events
            self._changed.clear()
            await self._changed.wait()
        raise self._refusal


class Worker:
    def __init__(self, engine: Engine, queue: int) -> None:
        self.metrics = Metrics(engine)
        self._engine = engine
        self._places = self._free = engine.slots + queue
        self._tickets: dict[Request, Ticket] = {}
        self._in_turn: dict[Ticket, None] = {}  # Streams with news, the longest waiting first.
        self._delivered = time.monotonic()
        self._has_work = threading.Event()
        self._has_stopped = False

    async def run(self) -> None:
        """Ends only when it is cancelled, or with the engine's exception."""
        try:
            await asyncio.to_thread(self._work, asyncio.get_running_loop())
        finally:
            self._has_stopped = True
            self._has_work.set()
            for ticket in self._tickets.values():
                ticket.fail(_stopped())

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        while not self._has_stopped:
            if not self._engine.busy:
                self._has_work.wait()
                self._has_work.clear()
            if events := self._engine.step():
                loop.call_soon_threadsafe(self._deliver, events)
                if all(len(event.request.tokens) == 1 for event in events):
                    time.sleep(HEAD_START_SECONDS)

    def _deliver(self, events: list[Event]) -> None:
        self.metrics.generated_tokens.inc(sum([event.token is not None for event in events]))
        now = time.monotonic()
        for event in events:
            if (ticket := self._tickets.get(event.request)) is None:
                continue
            if not ticket.has_begun:
                ticket.has_begun = True
                self.metrics.first_token.observe(now - ticket.opened)
                ticket.wake()
            elif ticket.streams:
                self._in_turn[ticket] = None
            if event.finish_reason == "error":
                ticket.fail(Refusal(str(event.request.error), status=500))
            else:
                ticket.put(event)
        turns, self._delivered = math.ceil((now - self._delivered) * CHUNKS_PER_SECOND), now
        for ticket in list(itertools.islice(self._in_turn, turns)):
            del self._in_turn[ticket]
            ticket.wake()

    @contextlib.contextmanager
    def ticket(self) -> Iterator[Ticket]:
        """Holds a place from before a body is read. Leaving cancels whatever still runs."""
        ticket, metrics = Ticket(), self.metrics
        self._reserve(ticket, 1)
        try:
            yield ticket
        finally:
            self._free += ticket.places
            self._in_turn.pop(ticket, None)
            for request in ticket.requests:
                self._engine.cancel(request)
                del self._tickets[request]
                metrics.choices.labels(request.finish_reason or "cancelled").inc()
                metrics.prompt_tokens.inc(request.prompt_tokens)
                metrics.cached_tokens.inc(request.cached_tokens)
            if ticket.requests:
                self._has_work.set()  # It takes a step to let go of what was cancelled.
                metrics.duration.observe(time.monotonic() - ticket.opened)

    def _reserve(self, ticket: Ticket, places: int) -> None:
        if places > self._places:
            raise Refusal(f"This server holds at most {self._places:,} choices at once.", "n")
        if places - ticket.places > self._free:
            raise Refusal("The server's queue is full. Try again soon.", None, "queue_full", 429)
        self._free -= places - ticket.places
        ticket.places = places

    def submit(self, ticket: Ticket, order: Order) -> None:
        if self._has_stopped:
            raise _stopped()
        self._reserve(ticket, len(order.prompts) * order.n)
        ticket.streams = order.stream
        for prompt in order.prompts:
            for row in range(order.n):
                request = self._engine.submit(
                    prompt,
                    order.max_tokens,
                    order.sampling,
                    stop=order.stop,
                    seed=order.seed,
                    row=row,
                    alternatives=order.alternatives or 0,
                )
                ticket.requests.append(request)
                self._tickets[request] = ticket
        self.metrics.requests.inc()
        self._has_work.set()


def _stopped() -> Refusal:
    return Refusal("The engine has stopped. The server's log says why.", status=503)
