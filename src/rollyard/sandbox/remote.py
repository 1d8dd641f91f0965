"""Sandboxes on another machine: a broker, and the link through it. One WebSocket is one sandbox."""

import hmac
import json
import re
import threading
from contextlib import suppress
from http import HTTPStatus

from websockets.exceptions import ConnectionClosed, InvalidStatus, InvalidURI, WebSocketException
from websockets.http11 import Request, Response
from websockets.sync.client import connect
from websockets.sync.connection import Connection
from websockets.sync.server import Server, ServerConnection, serve

from rollyard.config import validate
from rollyard.errors import InputError, RollyardError, one_line, secret
from rollyard.sandbox.backends import start_here
from rollyard.sandbox.link import LONGEST_MESSAGE, CannotStart, Link, Spec, greet, when_ready

_LONGEST_QUEUE = 20
_LONGEST_START = 960


class _WebSocketLink:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def send(self, message: bytes) -> None:
        try:
            self._connection.send(message)
        except ConnectionClosed as error:
            raise ConnectionError(f"the broker has gone ({error})") from None

    def receive(self, timeout: float | None) -> bytes:
        try:
            return self._connection.recv(timeout, decode=False)
        except ConnectionClosed as error:
            raise ConnectionError(f"the broker has gone ({error})") from None

    def close(self) -> None:
        self._connection.close()

    hang_up = close


def start(spec: Spec, url: str, token_env: str) -> Link:
    token = secret(token_env, "the sandbox broker's token")
    try:
        connection = connect(
            re.sub("^http", "ws", url),
            additional_headers={"Authorization": f"Bearer {token}"},
            max_size=LONGEST_MESSAGE,
            compression=None,
            open_timeout=60,
        ).__enter__()  # the link closes it
    except (InvalidURI, ValueError):
        raise InputError(f'"{url}" is not a broker\'s URL: write one such as http://127.0.0.1:8765') from None
    except (OSError, WebSocketException) as error:
        if isinstance(error, InvalidStatus) and error.response.status_code == HTTPStatus.UNAUTHORIZED:
            raise InputError(f"the sandbox broker at {url} refuses the token in {token_env}") from None
        raise CannotStart(f"no sandbox broker answers at {url} ({one_line(error)})") from None
    return when_ready(greet(_WebSocketLink(connection), spec.model_dump()), _LONGEST_START)


def broker(host: str, port: int, token: str, *, capacity: int, allow_network: bool) -> Server:
    """A server, not yet serving. Past its capacity, clients wait a while and are then refused."""
    slots = threading.Semaphore(capacity)

    def authorise(connection: ServerConnection, request: Request) -> Response | None:
        offered = "".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if hmac.compare_digest(offered, f"Bearer {token}".encode()):
            return None
        return connection.respond(HTTPStatus.UNAUTHORIZED, "A valid token is needed.\n")

    def handle(connection: ServerConnection) -> None:
        client = _WebSocketLink(connection)
        with suppress(OSError):
            try:
                spec = validate(Spec, json.loads(client.receive(60)), "the sandbox")
                if spec.network and not allow_network:
                    raise CannotStart("this broker gives no network: start it with --allow-network")
                # Waiting without end would deadlock episodes that hold one sandbox and need another to be graded in.
                if not slots.acquire(timeout=_LONGEST_QUEUE):
                    raise CannotStart(f"the broker's {capacity} sandboxes are all in use: raise its --capacity")
                try:
                    _relay(client, start_here(spec))
                finally:
                    slots.release()
            except (RollyardError, ValueError) as error:
                client.send(json.dumps({"error": str(error)}).encode())

    return serve(
        handle, host, port, process_request=authorise, max_size=LONGEST_MESSAGE, compression=None, backlog=1024
    )


def _relay(client: Link, agent: Link) -> None:
    """Pass messages both ways until either side ends, and then end the other."""

    def pump(source: Link, sink: Link) -> None:
        with suppress(OSError):
            while True:
                sink.send(source.receive(None))
        sink.hang_up()

    answers = threading.Thread(target=pump, args=(agent, client), daemon=True)
    try:
        client.send(b"{}")
        answers.start()
        pump(client, agent)
        answers.join(10)
    finally:
        agent.close()
