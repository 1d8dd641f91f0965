"""The host's side of forwarded ports. `guest/listeners.py` is the other side, and describes the messages."""

import queue
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rollyard.env.sandbox.guest.listeners import MAX_CONNECTIONS
from rollyard.env.sandbox.guest.messages import decode
from rollyard.env.sandbox.guest.streams import CHUNK_BYTES
from rollyard.env.sandbox.link import Link

_SOCKET_TIMEOUT_SECONDS = 60


class Forwarder:
    """Joins each connection to one of a sandbox's forwarded ports to that port's server.

    Connections come at any time, so its thread takes over reading the link. Replies are then read with `next_reply`.
    """

    def __init__(self, link: Link, send: Callable[[dict[str, Any]], None]) -> None:
        self._link = link
        self._send = send
        self.servers: dict[int, tuple[str, int]] = {}
        """The address of the server behind each port of the sandbox."""
        self._sockets: dict[int, socket.socket] = {}
        self._may_send = threading.Semaphore()
        self._has_ended = False
        self._replies: queue.SimpleQueue[dict[str, Any] | OSError] = queue.SimpleQueue()
        threading.Thread(target=self._read_link, daemon=True, name="rollyard-forwarder").start()

    def next_reply(self, timeout: float) -> dict[str, Any]:
        try:
            reply = self._replies.get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError("timed out") from None
        if isinstance(reply, OSError):
            raise reply
        return reply

    def _read_link(self) -> None:
        try:
            while True:
                message = decode(self._link.receive(None))
                event = message.pop("event", None)
                if event == "acknowledge":
                    self._may_send.release()
                elif event == "data":
                    self._on_data(**message)
                    self._send({"event": "acknowledge"})
                else:
                    self._replies.put(message)
        except OSError as error:
            self._replies.put(error)
        finally:
            self._has_ended = True
            self._may_send.release()
            for number in list(self._sockets):
                self._shut_down(number)

    def _on_data(self, port: int, connection: int, payload: bytes) -> None:
        """Pass a piece to its server. The first piece of a connection opens it, and an empty one closes it."""
        if not payload:
            self._shut_down(connection)
            return
        if connection not in self._sockets:
            self._open(connection, port)
        try:
            self._sockets[connection].sendall(payload)
        except (OSError, KeyError):
            self._shut_down(connection)

    def _open(self, number: int, port: int) -> None:
        if len(self._sockets) < 2 * MAX_CONNECTIONS:  # some may be closing
            with suppress(OSError, KeyError):
                self._sockets[number] = socket.create_connection(self.servers[port], _SOCKET_TIMEOUT_SECONDS)
        threading.Thread(target=self._read_server, args=[number], daemon=True).start()

    def _read_server(self, number: int) -> None:
        """Pass on what a server sends until it closes the connection, and then tell the guest to close it too."""
        if server := self._sockets.get(number):
            with server, suppress(OSError):
                while piece := _receive_without_timeout(server):
                    self._send_piece(number, piece)
        with suppress(OSError):
            self._send_piece(number, b"")
        self._sockets.pop(number, None)

    def _send_piece(self, number: int, piece: bytes) -> None:
        self._may_send.acquire()
        if self._has_ended:
            self._may_send.release()  # for the next thread that waits
            raise ConnectionError("the sandbox has closed")
        self._send({"event": "data", "connection": number, "payload": piece})

    def _shut_down(self, number: int) -> None:
        with suppress(OSError, KeyError):
            self._sockets[number].shutdown(socket.SHUT_RDWR)


def _receive_without_timeout(server: socket.socket) -> bytes:
    """Wait for data without a limit: the socket's timeout is meant for sending, and a model can take long to reply."""
    while True:
        with suppress(TimeoutError):
            return server.recv(CHUNK_BYTES)
