"""The commands for a server's tokens."""

from typing import Annotated

from cyclopts import App, Parameter

from rollyard.cli.options import Output, client
from rollyard.cli.terminal import err, print_json, print_table, say

app = App(name="tokens", help="Create, list and revoke the server's tokens.", sort_key=2)


@app.command
def create(
    name: str = "unnamed",
    /,
    *,
    project: list[str] | None = None,
    read_only: Annotated[bool, Parameter(negative=())] = False,
    output: Output = "table",
) -> None:
    """Make a token, and print it this once. Make the first on the server's own machine, without ROLLYARD_URL.

    Args:
        name: Who or what it is for.
        project: A project that it is for; repeat for more. Default: all.
        read_only: It can look, but not deploy, lease, train, stop or delete.
    """
    token = client().create_token(name, projects=project or (), write=not read_only)
    if output == "json":
        return print_json(token)
    say(f"Token {token.id}, to set as ROLLYARD_TOKEN. It will not be shown again.", to=err)
    return say(token.token)


@app.command(name="list")
def list_tokens(*, output: Output = "table") -> None:
    """List the tokens, without their secrets."""
    found = sorted(client().tokens(), key=lambda token: token.created)
    if output == "json":
        return print_json(found)
    rows = (
        [
            each.id,
            each.name,
            ", ".join(each.projects) or "all",
            "write" if each.write else "read",
            each.created,
            each.revoked,
        ]
        for each in found
    )
    headers = ["id", "name", "projects", "access", "created", "revoked"]
    return print_table(headers, rows, empty="None yet: `rollyard tokens create` makes one.")


@app.command
def revoke(id: str, /, *, output: Output = "table") -> None:
    """Make a token useless, within a second.

    Args:
        id: As `tokens list` shows it.
    """
    token = client().revoke_token(id)
    return print_json(token) if output == "json" else say(f"Revoked {token.id} ({token.name})")
