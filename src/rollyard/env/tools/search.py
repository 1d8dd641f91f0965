"""The `search` tool: BM25 over a corpus on this machine, or a retrieval service."""

from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

from rollyard.base.concurrency import in_new_thread
from rollyard.base.http_client import JsonClient
from rollyard.base.validation import Count
from rollyard.env.tools.corpus import Index, passage
from rollyard.env.tools.interface import ToolContext, ToolFunction, Toolset
from rollyard.env.tools.signature import Signature
from rollyard.errors import InputError, Unavailable, read_secret

_REQUEST_TIMEOUT_SECONDS = 20
_MAX_CONCURRENT_REQUESTS = 512
_MAX_QUERY_CHARS = 1000


def search(
    *, corpus: Path | None = None, url: str | None = None, token_env: str | None = None, top_k: Count = 3
) -> Toolset:
    """Build the `search` tool, over the retrieval service at `url` or else over a local `corpus`."""
    find: Callable[[str, int], Awaitable[list[str]]]
    client = None
    if url:
        token = token_env and read_secret(token_env, "the retrieval service's token")
        client = JsonClient(
            url, token=token, timeout=_REQUEST_TIMEOUT_SECONDS, max_concurrency=_MAX_CONCURRENT_REQUESTS
        )
        find = partial(_query_service, client)
    elif corpus:
        find = partial(_query_index, Index(corpus))
    else:
        raise InputError("give it a corpus (a folder or a JSON Lines file) or a url")

    signature = Signature(_schema_source, "search")

    async def run(context: ToolContext, arguments: dict[str, Any], timeout: float) -> str:
        query = signature.bind(arguments, context.episode)["query"]
        passages = await find(query[:_MAX_QUERY_CHARS], top_k) if query.strip() else []
        return "\n\n".join(f"[{rank}] {text}" for rank, text in enumerate(passages, 1)) or "Nothing was found."

    # A slow service is not the model's fault. So the client's own timeouts and retries apply, and end in `Unavailable`.
    function = ToolFunction("search", signature.description, signature.parameters, run, enforces_timeout=bool(client))
    return Toolset([function], close=client.aclose if client else None)


# Never called: its signature and docstring are the schema that the model sees.
def _schema_source(query: str) -> None:
    """Search the documents, and get the passages that match best."""


async def _query_index(index: Index, query: str, count: int) -> list[str]:
    return await in_new_thread(partial(index.find, query, count))


async def _query_service(client: JsonClient, query: str, count: int) -> list[str]:
    """Get passages from a retrieval service, with Search-R1's protocol, which other trainers use too."""
    answer: Any = await client.post("", {"queries": [query], "topk": count, "return_scores": True})
    try:
        return [passage(hit["document"], "the retrieval service") for hit in answer["result"][0][:count]]
    except (InputError, LookupError, TypeError):
        raise Unavailable(f"the retrieval service's answer has no result[0][n].document: {answer!r:.200}") from None
