"""The commands that serve other machines."""

from typing import Annotated

from cyclopts import Parameter, validators

from rollyard.cli.terminal import err, say
from rollyard.errors import secret


def broker(
    *,
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = 8765,
    capacity: Annotated[int, Parameter(validator=validators.Number(gt=1))] = 1024,
    allow_network: Annotated[bool, Parameter(negative=())] = False,
) -> None:
    """Make sandboxes for other machines. They must send the token in ROLLYARD_SANDBOX_TOKEN.

    Args:
        host: The address to listen on. Traffic is not encrypted: beyond a network that you trust, use a TLS proxy.
        port: The port; 0 takes a free one.
        capacity: Sandboxes at once. An episode that is graded in a sandbox needs two.
        allow_network: Let a client ask for a sandbox that has this machine's network.
    """
    from rollyard.sandbox import backends, remote
    from rollyard.sandbox.link import Spec

    token = secret(backends.TOKEN_VARIABLE, "the token that clients must send")
    backends.start_here(Spec()).close()
    with remote.broker(host, port, token, capacity=capacity, allow_network=allow_network) as server:
        say(f"Serving sandboxes at http://{host}:{server.socket.getsockname()[1]}", to=err)
        server.serve_forever()
