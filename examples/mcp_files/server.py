"""A small MCP server over one folder: `python server.py FOLDER`."""

import sys
from pathlib import Path

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("files")
root = Path(sys.argv[1]).resolve()


def inside(path: str) -> Path:
    """An MCP server is not sandboxed, so it must keep the model's paths in its folder itself."""
    resolved = (root / path).resolve()
    if root not in resolved.parents:
        raise ToolError(f"{path} is outside the folder")
    resolved.parent.mkdir(parents=True, exist_ok=True)
    return resolved


@server.tool()
def write_file(path: str, content: str) -> str:
    """Write a text file."""
    inside(path).write_text(content, encoding="utf-8")
    return f"Wrote {path}"


@server.tool()
def move_file(source: str, destination: str) -> str:
    """Move or rename a file."""
    if not inside(source).is_file():
        raise ToolError(f"there is no file {source}")
    inside(source).rename(inside(destination))
    return f"Moved {source} to {destination}"


server.run()
