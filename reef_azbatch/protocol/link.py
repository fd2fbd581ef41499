"""One end of a resumable link: messages arrive once and in order, over any number of streams.

Each end counts the messages it has received and puts that count in every frame. A sender keeps a
message until the count covers it, and on a new stream starts again from there. Nothing here does
I/O or reads a clock.
"""

from collections import deque
from collections.abc import Sequence

from reef_azbatch.protocol.shim_pb2 import Frame, Message

# Small enough that a heartbeat never waits long behind one frame.
FRAME_TARGET_BYTES = 256 << 10
# Receipts ride on other frames; only a backlog this large earns a frame of its own.
RECEIPT_AFTER_MESSAGES = 16


class ProtocolError(Exception):
    """The peer broke the link's rules."""


class Link:
    def __init__(self) -> None:
        self.received = 0
        self._receipted = 0
        self._acknowledged = 0
        self._in_flight: deque[Message] = deque()
        self._queued: deque[Message] = deque()

    def send(self, message: Message) -> None:
        self._queued.append(message)

    def resume(self, greeting: Frame) -> None:
        """Begin a new stream, given the peer's first frame on it."""
        self._acknowledge(greeting.received)
        self._queued.extendleft(reversed(self._in_flight))
        self._in_flight.clear()

    @property
    def has_frame(self) -> bool:
        return bool(self._queued) or self.received - self._receipted >= RECEIPT_AFTER_MESSAGES

    def next_frame(self) -> Frame:
        """Take as much as fits in a frame. With nothing queued, the frame is a bare receipt."""
        frame = Frame(received=self.received, first=self._acknowledged + len(self._in_flight))
        self._receipted = self.received
        size = 0
        while self._queued and size < FRAME_TARGET_BYTES:
            message = self._queued.popleft()
            self._in_flight.append(message)
            frame.messages.append(message)
            size += message.ByteSize()
        return frame

    def unacknowledged(self) -> Frame:
        """Everything that the peer may not have, for delivery through storage."""
        return Frame(first=self._acknowledged, messages=[*self._in_flight, *self._queued])

    def receive(self, frame: Frame) -> Sequence[Message]:
        """Return those of the frame's messages that have not been seen before."""
        if frame.first > self.received:
            raise ProtocolError(f"Expected message {self.received}, but the frame starts at {frame.first}.")
        self._acknowledge(frame.received)
        fresh = frame.messages[self.received - frame.first :]
        self.received += len(fresh)
        return fresh

    def _acknowledge(self, count: int) -> None:
        if count > self._acknowledged + len(self._in_flight) + len(self._queued):
            raise ProtocolError(f"The peer claims {count} messages, more than were ever sent.")
        while self._acknowledged < count:
            (self._in_flight or self._queued).popleft()
            self._acknowledged += 1
