"""An MCP server for the tests: over stdio, or with a port as its argument, over HTTP. It lists two tools a page."""

import os
import sys
import time

import anyio
import uvicorn
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server
from mcp.shared.exceptions import MCPError
from starlette.responses import JSONResponse

NAMES = ["count", "whoami", "fail", "refuse", "sleep", "die", "block", "mixed.content"]
calls = []


async def list_tools(context, params):
    start = int(params.cursor) if params and params.cursor else 0
    tools = [
        types.Tool(name=name, description=f"Does {name}.", input_schema={"type": "object"})
        for name in NAMES[start : start + 2]
    ]
    return types.ListToolsResult(tools=tools, next_cursor=str(start + 2) if NAMES[start + 2 :] else None)


async def call_tool(context, params):
    def text(value, **options):
        return types.CallToolResult(content=[types.TextContent(text=str(value))], **options)

    match params.name:
        case "count":
            calls.append(1)
            return text(len(calls))
        case "whoami":
            token = context.request.headers.get("authorization") if context.request else None
            return text(f"{os.getpid()} {os.environ.get('GIVEN')} {os.environ.get('HOST_SECRET')} {token}")
        case "fail":
            return text("it went\nwrong", is_error=True)
        case "refuse":
            raise MCPError(code=types.INVALID_PARAMS, message="bad parameters")
        case "sleep":
            await anyio.sleep_forever()
        case "block":
            time.sleep(99)
        case "die":
            os._exit(1)
    return types.CallToolResult(
        content=[types.TextContent(text="see"), types.ImageContent(data="AAAA", mime_type="image/png")]
    )


server = Server("peer", on_list_tools=list_tools, on_call_tool=call_tool)


app = server.streamable_http_app()


async def limited(scope, receive, send):
    """Answers 429, with a body that JSON-RPC allows, once `count` has been called five times."""
    if scope["type"] == "http" and len(calls) >= 5:
        app_or_refusal = JSONResponse(
            {"jsonrpc": "2.0", "id": None, "error": {"code": -1, "message": "slow down"}}, 429
        )
    else:
        app_or_refusal = app
    await app_or_refusal(scope, receive, send)


async def serve_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if sys.argv[1:] and sys.argv[1].isdigit():
    uvicorn.run(limited, host="127.0.0.1", port=int(sys.argv[1]), log_level="error")
else:
    anyio.run(serve_stdio)
