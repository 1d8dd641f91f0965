"""Many two-way message channels over one pair of pipes.

An instance's standard streams are its only way out. They carry the sessions that the host opens and the sandboxes that
the instance asks for, so it needs no network and no shared socket, and it sees the end of its input if the host dies.
A message is a channel's number, a length, and that many bytes. A negative length opens or closes the channel.
"""

import asyncio
import queue
import struct
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from typing import IO

from rollyard.env.sandbox.link import MAX_MESSAGE_BYTES

_HEADER = struct.Struct(">Qi")
_OPEN = -1
_CLOSE = -2
_MAX_UNREAD_MESSAGES = 8
_CLOSE_TIMEOUT_SECONDS = 20
_SKIP_BYTES = 1 << 20


class MessageTooLarge(ConnectionError):
    """The other side sent a message over the channel's limit. It was skipped, so the other channels go on."""


class Channel:
    """One channel of a `Multiplexer`. It implements the sandboxes' `Link` protocol, and can also be read with await."""

    def __init__(self, multiplexer: "Multiplexer", number: int, max_message_bytes: int = MAX_MESSAGE_BYTES) -> None:
        self._multiplexer = multiplexer
        self._number = number
        self._max_message_bytes = max_message_bytes
        self._lock = threading.Lock()
        self._unread: deque[bytes | MessageTooLarge] = deque()
        self._pending_read: Future[bytes] | None = None
        self._sent_close = False
        self.ended: Future[None] = Future()
        """Done once the other side has closed the channel."""
        self.ended.set_running_or_notify_cancel()

    def send(self, message: bytes) -> None:
        if self._sent_close or self.ended.done():
            raise ConnectionError("the channel is closed")
        self._multiplexer._write(self._number, len(message), message)

    def next_message(self) -> Future[bytes]:
        """A future for the next message. It fails with `ConnectionError` if the channel closes first."""
        future: Future[bytes] = Future()
        future.set_running_or_notify_cancel()
        with self._lock:
            if self._unread:
                _resolve(future, self._unread.popleft())
            elif self.ended.done():
                future.set_exception(ConnectionError("the channel is closed"))
            else:
                self._pending_read = future
        return future

    def receive(self, timeout: float | None) -> bytes:
        return self.next_message().result(timeout)

    async def receive_async(self) -> bytes:
        return await asyncio.wrap_future(self.next_message())

    def disconnect(self) -> None:
        """Close this side of the channel, without waiting for the other."""
        with self._lock:
            if not self._sent_close:
                self._sent_close = True
                self._multiplexer._write(self._number, _CLOSE)

    def close(self) -> None:
        """Close this side of the channel, and wait for the other side to close too."""
        self.disconnect()
        with suppress(TimeoutError):
            self.ended.result(_CLOSE_TIMEOUT_SECONDS)

    def _deliver(self, message: bytes | MessageTooLarge | None) -> None:
        """Pass a message to the waiting reader, or queue it. None means that the other side has closed."""
        with self._lock:
            pending_read = self._pending_read
            self._pending_read = None
            if message is None:
                self.ended.set_result(None)
            elif not pending_read:
                self._unread.append(message)
        if pending_read:
            if message is None:
                pending_read.set_exception(ConnectionError("the channel is closed"))
            else:
                _resolve(pending_read, message)
        if len(self._unread) > _MAX_UNREAD_MESSAGES:
            raise ConnectionError("the other side sent too many unrequested messages")


def _resolve(read: Future[bytes], message: bytes | MessageTooLarge) -> None:
    if isinstance(message, MessageTooLarge):
        read.set_exception(message)
    else:
        read.set_result(message)


def _read_message(incoming: IO[bytes], length: int, max_bytes: int) -> bytes | MessageTooLarge:
    """Read a message or, if it is too large, skip it without holding it in memory."""
    if length > max_bytes:
        for skipped in range(0, length, _SKIP_BYTES):
            incoming.read(min(_SKIP_BYTES, length - skipped))
        return MessageTooLarge(f"a message of {length / (1 << 20):.1f} MiB, and the limit is {max_bytes >> 20} MiB")
    message = incoming.read(length)
    if len(message) != length:
        raise ConnectionError("the input ended inside a message")
    return message


class Multiplexer:
    """One end of a pair of pipes that carry many channels.

    Its own threads do the reading and the writing, so that nothing else blocks if the other side hangs.
    """

    def __init__(
        self, incoming: IO[bytes], outgoing: IO[bytes], accept: Callable[[Channel], None], *, first_channel: int
    ) -> None:
        """`accept` is called, on the reading thread, with each channel that the other side opens.

        One side passes `first_channel` = 0 and the other 1, so that one uses even channel numbers and the other odd.
        """
        self._accept = accept
        self._channel_numbers = count(first_channel, 2)
        self._channels: dict[int, Channel] = {}
        self._lock = threading.Lock()
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.ended = threading.Event()
        threading.Thread(target=self._send_all, args=[outgoing], daemon=True).start()
        threading.Thread(target=self._receive_all, args=[incoming], daemon=True).start()

    def open(self, max_message_bytes: int = MAX_MESSAGE_BYTES) -> Channel:
        """Open a channel that receives messages up to a size. If the connection has ended, it is already closed."""
        with self._lock:
            channel = Channel(self, next(self._channel_numbers), max_message_bytes)
            if self.ended.is_set():
                channel._deliver(None)
            else:
                self._channels[channel._number] = channel
                self._write(channel._number, _OPEN)
        return channel

    def close_output(self) -> None:
        """Close the outgoing pipe, once the queued messages have been sent."""
        self._outbox.put(None)

    def _write(self, number: int, length: int, message: bytes = b"") -> None:
        self._outbox.put(_HEADER.pack(number, length) + message)

    def _send_all(self, outgoing: IO[bytes]) -> None:
        with suppress(OSError), outgoing:
            while message := self._outbox.get():
                outgoing.write(message)
                if self._outbox.empty():
                    outgoing.flush()

    def _receive_all(self, incoming: IO[bytes]) -> None:
        """Dispatch messages until the input ends or is malformed, and then close every channel."""
        try:
            with suppress(OSError, KeyError, struct.error), incoming:
                while True:
                    number, length = _HEADER.unpack(incoming.read(_HEADER.size))
                    if length == _OPEN and number not in self._channels:
                        self._channels[number] = Channel(self, number)
                        self._accept(self._channels[number])
                    elif length == _CLOSE:
                        self._channels.pop(number)._deliver(None)
                    elif length >= 0:
                        channel = self._channels[number]
                        channel._deliver(_read_message(incoming, length, channel._max_message_bytes))
                    else:
                        break
        finally:
            with self._lock:
                self.ended.set()
            self.close_output()
            while self._channels:
                _, channel = self._channels.popitem()
                channel._deliver(None)
