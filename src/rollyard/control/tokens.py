"""Operations on the server's access tokens.

Only a hash of each secret is stored. The secrets are random, so a fast hash is as safe as a slow one.
"""

import hashlib
import secrets
from dataclasses import asdict, dataclass
from typing import Annotated, Any

import sqlalchemy as sa
from pydantic import Field

from rollyard.control.names import Project, checked_project
from rollyard.control.operation import Caller, Limit, Page, Text, operation, paginate, threaded
from rollyard.errors import NotFound
from rollyard.store.database import tokens, transaction
from rollyard.store.files import now


@dataclass(frozen=True)
class Token:
    """An access token's rights, without its secret."""

    id: str
    name: str
    projects: list[str]
    """The projects that the token may use; empty for all."""
    write: bool
    created: str
    revoked: str | None


@dataclass(frozen=True)
class NewToken(Token):
    """A token that has just been created, with its secret."""

    token: str
    """The secret, which is never shown again."""


@operation("POST", "/tokens")
@threaded
def create_token(
    caller: Caller, name: Text, projects: Annotated[list[Project], Field(max_length=1000)], write: bool
) -> NewToken:
    """Create a token for the given projects or, if the list is empty, for all."""
    caller.require_administrator("manage tokens")
    token = Token(
        id=secrets.token_hex(4),
        name=name,
        projects=sorted({checked_project(project) for project in projects}),
        write=write,
        created=now(),
        revoked=None,
    )
    secret = f"ry_{secrets.token_urlsafe(32)}"
    with transaction() as database:
        database.execute(tokens.insert().values(**asdict(token), hash=_hash(secret)))
    return NewToken(**asdict(token), token=secret)


@operation("GET", "/tokens")
@threaded
def list_tokens(caller: Caller, cursor: Text | None = None, limit: Limit = 100) -> Page[Token]:
    """List tokens, including revoked ones."""
    caller.require_administrator("manage tokens")
    with transaction() as database:
        query = tokens.select().where(tokens.c.id > (cursor or "")).order_by(tokens.c.id).limit(limit + 1)
        rows = database.execute(query).all()
        return paginate(map(_token_from_row, rows), limit, lambda token: token.id)


@operation("DELETE", "/tokens/{id}")
@threaded
def revoke_token(caller: Caller, id: Text) -> Token:
    """Revoke a token. Revoking it again changes nothing."""
    caller.require_administrator("manage tokens")
    with transaction() as database:
        database.execute(tokens.update().where(tokens.c.id == id, tokens.c.revoked.is_(None)).values(revoked=now()))
        if row := database.execute(tokens.select().where(tokens.c.id == id)).first():
            return _token_from_row(row)
    raise NotFound(f'there is no token with the id "{id}": `rollyard tokens list` shows them')


def authenticate(secret: str) -> Token | None:
    """The token with this secret, or None if there is none or it has been revoked."""
    with transaction() as database:
        query = tokens.select().where(tokens.c.hash == _hash(secret), tokens.c.revoked.is_(None))
        row = database.execute(query).first()
    return _token_from_row(row) if row else None


def _hash(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _token_from_row(row: sa.Row[Any]) -> Token:
    return Token(row.id, row.name, row.projects, row.write, row.created, row.revoked)
