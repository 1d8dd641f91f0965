"""What becomes of each kind of response from an MCP server, against a server whose responses are scripted."""

import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

import pytest
from scripted import EnvHarness, Script, call, play, results

from rollyard import MCP, Environment, RollyardError

pytestmark = pytest.mark.anyio

IMAGE = {"type": "image", "data": "AAAA", "mimeType": "image/png"}
AUDIO = {"type": "audio", "data": "BBBB", "mimeType": "audio/wav"}
HANG_UP = None


class Http(NamedTuple):
    """A whole HTTP response, in place of a JSON-RPC result."""

    status: int
    body: Any = ""
    headers: Any = (("Content-Type", "application/json"),)


def rpc_error(status, code):
    return Http(status, {"jsonrpc": "2.0", "id": None, "error": {"code": code, "message": "refused"}})


def event_stream(*messages):
    events = "".join(f"data: {json.dumps({'jsonrpc': '2.0'} | message)}\n\n" for message in messages)
    return Http(200, events, [("Content-Type", "text/event-stream")])


def text(value):
    return {"type": "text", "text": value}


def page(*names, **fields):
    return {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in names], **fields}


class Handler(BaseHTTPRequestHandler):
    """Answers a method with its entry in `server.answers`: a result, an `Http`, or a function of the request."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = self.server.answers.get(request["method"], Http(202))
        if self.path == "/moved":
            answer = Http(307, headers=[("Location", "/mcp")])
        if callable(answer):
            answer = answer(request)
        if answer is HANG_UP:
            return
        if not isinstance(answer, Http):
            answer = Http(200, {"jsonrpc": "2.0", "id": request["id"], "result": answer})
        self.send_response(answer.status)
        for header in answer.headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write((answer.body if isinstance(answer.body, str) else json.dumps(answer.body)).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def peer():
    """A server with one tool, `look`, that knows only the handshake from before 2026."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answers = {
            "server/discover": Http(404),
            "initialize": {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "peer", "version": "1"},
            },
            "tools/list": page("look"),
            "tools/call": {"content": [text("seen")]},
        }
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def make_env(peer, path="/mcp"):
    tools = [MCP(url=f"http://127.0.0.1:{peer.server_port}{path}")]
    return Environment([{"prompt": "Go."}], tools=tools, rewards=[lambda episode: 1])


async def look(peer, answer):
    """Play an episode whose one call gets this answer."""
    peer.answers["tools/call"] = answer
    return await play(make_env(peer), call("look"), "Done.")


@pytest.mark.parametrize(
    ("status", "message"),
    [(401, "401 Unauthorized.*token_env"), (403, "403 Forbidden"), (404, "404.*URL"), (503, "503")],
)
@pytest.mark.parametrize("method", ["initialize", "tools/list"])
async def test_a_server_that_refuses_to_open_is_reported_with_its_status(peer, method, status, message):
    peer.answers[method] = Http(status)
    with pytest.raises(RollyardError, match=message):
        await play(make_env(peer))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (Http(404), "404"),
        (rpc_error(404, -32601), "404"),
        (rpc_error(400, -32000), "400"),  # how some servers say that a session has expired
        (Http(405), "405"),
        (Http(410), "410"),
        (Http(202), "202"),
        (Http(302, headers=[("Location", "/login")]), "Redirect"),
        (Http(200, "<p>Sign in", [("Content-Type", "text/html")]), "text/html"),
        (Http(200, '{"jsonrpc": "2.'), "Failed to parse"),
        (Http(200, "data: {\n\n", [("Content-Type", "text/event-stream")]), "Failed to parse"),
        (event_stream(), "ended without a response"),
        (HANG_UP, "request failed"),
    ],
)
async def test_a_call_that_fails_in_transport_is_not_scored(peer, answer, cause):
    episode = await look(peer, answer)
    assert episode.outcome == "environment_failure"
    assert cause in episode.error


@pytest.mark.parametrize(
    "answer", [rpc_error(200, -32602), rpc_error(200, -32600), rpc_error(400, -32602), Http(413), Http(422)]
)
async def test_a_call_that_fails_for_its_arguments_is_scored(peer, answer):
    episode = await look(peer, answer)
    assert episode.calls[0].error
    assert episode.reward == 1


async def test_an_episode_is_played_again_in_a_new_session_when_one_has_expired(peer):
    answers = iter([Http(404), {"content": [text("seen")]}])
    episode = await look(peer, lambda request: next(answers))
    assert episode.retries == 1
    assert results(episode) == ["seen"]


async def test_a_redirect_on_the_same_server_is_followed(peer):
    assert results(await play(make_env(peer, "/moved"), call("look"), "Done.")) == ["seen"]


async def test_a_result_of_megabytes_is_shortened_like_any_other(peer):
    result = {"content": [text("x" * (2 << 20))]}
    episode = await look(peer, lambda request: event_stream({"id": request["id"], "result": result}))
    assert "characters cut" in results(episode)[0]


@pytest.mark.parametrize(
    ("content", "structured", "shown"),
    [
        ([IMAGE], {"n": 1}, '[image]\n{"n": 1}'),
        ([AUDIO, text(" ")], {"n": 1}, '[audio]\n{"n": 1}'),
        ([text("n is 1"), IMAGE], {"n": 1}, "n is 1\n[image]"),
        ([IMAGE], {"picture": "AAAA"}, '[image]\n{"picture": "[image]"}'),
        ([{"type": "resource", "resource": {"uri": "file:///a", "text": "A"}}], {"n": 1}, 'A\n{"n": 1}'),
        ([{"type": "resource", "resource": {"uri": "file:///a", "blob": "AAAA"}}], None, "[file:///a]"),
        ([{"type": "resource_link", "uri": "file:///a", "name": "a", "description": "Sums"}], None, "[file:///a] Sums"),
        ([], {"é": 1}, '{"é": 1}'),
        ([], None, ""),
    ],
)
async def test_each_mix_of_content_is_shown(peer, content, structured, shown):
    assert results(await look(peer, {"content": content, "structuredContent": structured})) == [shown]


@pytest.mark.parametrize(
    "pages",
    [
        [page("a", nextCursor=""), page("b")],
        [page("a", "b", nextCursor="")] * 2,
        [page("a", "b", nextCursor=""), rpc_error(200, -32602)],
        [page("a", nextCursor="x"), page("b", nextCursor="x"), page("b", nextCursor="x")],
        [page("a", nextCursor="x"), page("b", nextCursor="y"), page("a", nextCursor="x")],
        [page("a", nextCursor="x"), page(nextCursor="y"), page("b")],
    ],
)
async def test_every_tool_is_offered_once_whatever_the_cursors(peer, pages):
    remaining = iter(pages)
    peer.answers["tools/list"] = lambda request: next(remaining)
    script = Script("Done.")
    async with EnvHarness(make_env(peer)) as harness:
        await harness.play(script)
    assert [tool["function"]["name"] for tool in script.tools] == ["a", "b"]


async def test_a_change_of_tools_gets_one_warning(peer, caplog):
    changed = {"method": "notifications/tools/list_changed"}
    await look(peer, lambda request: event_stream(changed, changed, {"id": request["id"], "result": {"content": []}}))
    assert caplog.text.count("has changed its tools") == 1


async def test_a_servers_instructions_are_logged(peer, caplog):
    caplog.set_level(logging.INFO, "rollyard")
    peer.answers["initialize"]["instructions"] = "Look first."
    await play(make_env(peer), "Done.")
    assert "system_prompt:\nLook first." in caplog.text
