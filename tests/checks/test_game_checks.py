"""Tests of what `rollyard check` finds in worlds, and that following each remedy clears its finding."""

import itertools
import json
import re
import threading

import folders
import pytest
from paths import ROOT
from websockets.datastructures import Headers
from websockets.http11 import Response
from websockets.sync.server import serve

# A corridor in which each move costs COST, and the last cell earns 1. The code of a case goes in place of %s.
SOURCE = '''
from typing import Literal
from rollyard import *

LENGTH = 3
COST = 0
options = {}

class Corridor:
    def reset(self, episode):
        self.cell = 0
        return "Go left or right."

    def _move(self, way):
        self.cell = max(0, self.cell + (1 if way == "right" else -1))
        return Step(f"Cell {self.cell}.", reward=(self.cell == LENGTH) - COST, done=self.cell == LENGTH)

class WithTool(Corridor):
    @tool
    def move(self, way: Literal["left", "right"]) -> Step:
        """Move."""
        return self._move(way)

class WithWords(Corridor):
    other_reply = Step(reward=0, done=True)

    def step(self, reply):
        return self._move(reply) if reply in ("left", "right") else self.other_reply

World = WithTool
%s
env = Environment(**{"tasks": [{}], "world": World} | options)
'''


@pytest.fixture
def check(cli, tmp_path):
    """Checks the corridor with more code, or a URL, and returns the findings by the name of their check."""
    numbers = itertools.count()

    def run(code, *flags):
        env = code if code.startswith("http") else folders.write(tmp_path / f"game{next(numbers)}", SOURCE % code)
        _, out, err = cli("check", env, *flags, "-o", "json")
        assert out, err
        return {finding["check"]: finding for finding in json.loads(out)["findings"]}

    return run


def in_remedy(finding, pattern):
    return re.search(pattern, finding["remedy"])[1]


def token_limit_flag(findings):
    return "--rewards.token-limit=" + in_remedy(findings["overrunning"], r"token_limit = (-?\d+)")


@pytest.mark.parametrize(
    "code",
    [
        "",
        "World = WithWords",
        "LENGTH = 5",
        "LENGTH = 8\noptions['limits'] = Limits(turns=8)",
        "options['tasks'] = lambda index: {'prompt': 'Play.'}",
        "import random\noptions['rewards'] = [Reward(lambda episode: random.random(), weight=0.01)]",
    ],
    ids=["tools", "words", "just enough turns", "more turns", "equal rows as seeds", "a noisy reward"],
)
def test_a_sound_game_has_no_finding_of_a_game(check, code):
    findings = check(code)
    assert set(findings) == ({"determinism"} if "random" in code else set())


LOCK = """
class World:
    def reset(self, episode):
        self.wrong = 0
        return "Find the code."

    def step(self, reply):
        self.wrong += 1
        return Step("Still locked.", reward=%s)
"""


@pytest.mark.parametrize(
    ("code", "turn"),
    [
        (LOCK % "-0.1", 1),
        (LOCK % "0.5 if self.wrong == 1 else -0.1", 2),
        (LOCK % "-0.3 if self.wrong == 5 else 0.1", 5),
        (LOCK % "0" + "options['rewards'] = [lambda episode: -0.1 * episode.world.wrong]", 1),
    ],
    ids=["every step costs", "later steps cost", "the last step costs", "a reward counts the steps"],
)
def test_overrunning_that_pays_is_found_until_it_has_a_reward(check, code, turn):
    findings = check(code)
    assert set(findings) == {"overrunning"}
    assert f"running out of tokens on turn {turn} " in findings["overrunning"]["evidence"]
    assert check(code, token_limit_flag(findings)) == {}


def test_a_cost_per_call_outside_a_game_is_no_fault(check):
    code = """
def search(query: str) -> str:
    "Search."
    return "Nothing."
rewards = [lambda episode: (episode.reply == "Oslo") - 0.1 * len(episode.calls)]
options = {"world": None, "tasks": [{"prompt": "Where?"}], "tools": [search], "rewards": rewards}
"""
    assert check(code) == {}


QUESTIONS = """
class World:
    @tool
    def look_up(self, key: str) -> str:
        "Look a key up."
        return "No such key."
def correct(episode): return episode.reply == str(episode.task["answer"]).strip("[]")
def cost(episode): return -0.01 * len(episode.calls)
options["tasks"] = [{"prompt": f"What is item {n}?", "answer": %s} for n in range(16)]
options["rewards"] = [correct, cost]
"""


@pytest.mark.parametrize("answer", ["n + 100", "[n + 100]"], ids=["known answers", "hidden answers"])
def test_a_cost_per_call_is_no_fault_in_a_world_that_only_helps_to_answer(check, answer):
    assert check(QUESTIONS % answer) == {}


def test_the_reward_that_is_suggested_for_overrunning_is_not_that_of_junk(check):
    code = LOCK % "-0.01" + "options['rewards'] = [lambda episode: -0.01 * len(episode.reply)]"
    flag = token_limit_flag(check(code))
    assert flag == "--rewards.token-limit=-1"
    assert check(code, flag) == {}


def test_the_reward_that_is_suggested_for_quitting_is_below_that_of_playing(check):
    assert float(in_remedy(check("COST = 0.1")["quitting"], r"reward=(\S+),")) < -0.5


def test_a_task_may_hold_itself(check):
    code = "node = {}\nnode['self'] = node\noptions['tasks'] = lambda index: {'prompt': str(index), 'graph': node}"
    assert check(code) == {}


def test_each_way_to_skip_the_cost_of_moves_is_found_and_the_remedies_clear_them(check):
    findings = check("COST = 0.1")
    assert set(findings) == {"quitting", "stalling", "overrunning"}
    assert findings["quitting"]["evidence"].endswith("earned -0.5")

    step = in_remedy(findings["quitting"], r"(Step\(.*\))")
    reward = in_remedy(findings["stalling"], r"(Reward\(.*\))")
    mended = f"COST = 0.1\nWorld.step = lambda self, reply: {step}\noptions['rewards'] = [{reward}]"
    assert check(mended, token_limit_flag(findings)) == {}


@pytest.mark.parametrize(
    "code",
    [
        "World = WithWords",
        "def dig() -> Step:\n    'Dig.'\n    return Step('Sand.', reward=-COST)\n"
        "options = {'world': None, 'tasks': [{'prompt': 'Dig.'}], 'tools': [dig]}",
        "COST = 0\noptions['rewards'] = [lambda episode: -0.1 * len(episode.calls)]",
        "def resign(self) -> Step:\n    'Resign.'\n    return Step(done=True)\n"
        "World.resign = tool(resign)\nWorld.step = lambda self, reply: Step(reward=-1, done=True)",
    ],
    ids=["a reply that is no move", "a plain tool", "a reward that counts moves", "a move that resigns"],
)
def test_quitting_that_pays_is_found_in_any_game(check, code):
    assert "quitting" in check(f"COST = 0.1\n{code}")


TREADMILL = """
import gymnasium

class Treadmill(gymnasium.Env):
    observation_space = gymnasium.spaces.Text(9, charset="abcdefghijklmnopqrstuvwxyz")
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return "start", {}

    def step(self, action):
        return "moved", -2, False, False, {}

spec = gymnasium.envs.registration.EnvSpec("Treadmill-v0", Treadmill, disable_env_checker=True)
World = Gym(spec, actions=["walk", "run"], invalid_reward=%s)
"""


def test_a_gym_whose_invalid_replies_are_free_is_found_until_they_cost_as_much_as_a_move(check):
    findings = check(TREADMILL % 0)
    invalid_reward = in_remedy(findings["stalling"], r"reward of (\S+)")
    assert "stalling" not in check(TREADMILL % invalid_reward)


WINDING = """
def move(self, way: Literal["left", "right"]) -> Step:
    "Move."
    return self._move("right" if way == ["left", "right"][self.cell % 2] else "left")
World.move = tool(move)
"""
SOLVED_BY_STATE = """
World._move = lambda self, way: setattr(self, "cell", self.cell + (way == "right")) or f"Cell {self.cell}."
options["rewards"] = [lambda episode: episode.world.cell == LENGTH]
"""


@pytest.mark.parametrize(
    "code",
    ["", "World = WithWords", WINDING, SOLVED_BY_STATE],
    ids=["one move repeated", "words", "two moves in turn", "no step ends it"],
)
def test_a_game_that_needs_more_turns_than_the_limit_is_found_until_it_has_them(check, code):
    code = f"LENGTH = 8\n{code}"
    findings = check(code)
    assert set(findings) == {"turn_limit"}
    assert "limit of 5" in findings["turn_limit"]["message"]
    assert "takes 8 turns" in findings["turn_limit"]["evidence"]
    assert check(code, "--limits.turns", in_remedy(findings["turn_limit"], r"turns = (\d+)")) == {}


@pytest.mark.parametrize(
    ("annotation", "value"),
    [("Literal['a', 'b', 'c']", "c"), ("Annotated[int, Field(ge=0, le=77)]", 77), ("int", 4), ("bool", False)],
)
def test_an_action_that_gets_its_episode_dropped_is_named(check, annotation, value):
    code = f"""
from typing import Annotated
from pydantic import Field
def push(self, button: {annotation}) -> str:
    "Push."
    if button == {value!r}:
        raise Unavailable("it broke")
    return "Click."
World.push = tool(push)
"""
    assert f"calling push({json.dumps({'button': value})})" in check(code)["junk"]["evidence"]


@pytest.mark.parametrize(("condition", "level"), [("True", "error"), ("episode.task['n'] == 2", "warning")])
def test_a_world_that_is_done_at_its_reset_is_named(check, condition, level):
    code = f"""
class World(WithTool):
    def reset(self, episode):
        return Step(super().reset(episode), done={condition})
options["tasks"] = [{{"n": n}} for n in range(6)]
"""
    findings = check(code)
    assert set(findings) == {"reset"}
    assert findings["reset"]["level"] == level


@pytest.mark.slow
def test_a_step_that_always_raises_fails_every_episode_and_each_cause_is_named(check):
    code = LOCK % "{}[0]"
    code += "World.reset = lambda self, episode: setattr(self, 'wrong', 0) or str(1 / episode.task['n'])\n"
    findings = check(code + "options['tasks'] = [{'n': 0}, {'n': 1}]")
    assert set(findings) == {"episodes"}
    assert "ZeroDivisionError" in findings["episodes"]["evidence"]
    assert "KeyError" in findings["episodes"]["evidence"]


@pytest.mark.parametrize(
    ("code", "level"),
    [
        ("options['tasks'] = lambda index: {'prompt': str(random.random())}", "error"),
        ("options['eval_tasks'] = lambda index: {'prompt': str(random.random())}", "error"),
        ("SALT = random.random()\noptions['tasks'] = lambda index: {'prompt': f'{index} {SALT}'}", "error"),
        ("options['tasks'] = lambda index: {'prompt': str(index), 'id': random.random()}", "warning"),
    ],
    ids=["each call", "held out", "each import", "not in the prompt"],
)
def test_a_task_function_that_gives_two_tasks_for_one_index_is_named(check, code, level):
    finding = check(f"import random\n{code}")["determinism"]
    assert "different tasks for one index" in finding["message"]
    assert finding["level"] == level


@pytest.mark.slow
def test_a_task_function_that_hangs_on_one_index_does_not_hold_up_the_check(check, tmp_path):
    code = """
import time
from pathlib import Path
from random import Random

def make_task(index):
    if index == Random(0).sample(range(100), 12)[-1]:  # the last task that the checks sample
        time.sleep(5)
        (Path(__file__).parent.parent / "waited").touch()
    return {"prompt": f"Task {index}."}

options = {"tasks": make_task, "world": None, "rewards": [lambda episode: 0]}
"""
    check(code, "--timeouts.environment", 0.5)
    assert not (tmp_path / "waited").exists()


def test_a_task_may_come_from_its_index_and_hold_objects(check):
    task = "{'prompt': str(Random(index).random()), 'checker': object(), 'nan': float('nan'), 'set': {'a', 'b'}}"
    assert check(f"from random import Random\noptions['tasks'] = lambda index: {task}") == {}


def test_what_the_model_sees_is_printed_short_and_as_text(cli, tmp_path):
    code = r"options |= {'system_prompt': '[red]Play\x1b[2J', 'tasks': [{'prompt': 'long ' * 2000}]}"
    folder = folders.write(tmp_path / "game", SOURCE % code)
    _, out, _ = cli("check", folder)
    assert r"[red]Play\x1b[2J" in out
    assert "Go left or right." in " ".join(out.split())
    assert "Tool move: Move." in out
    assert '"enum": ["left", "right"]' in out
    assert out.count("long") < 200
    _, out, _ = cli("check", folder, "-o", "json")
    assert list(json.loads(out)) == ["ok", "findings", "episodes", "measurements", "demonstrations"]


@pytest.mark.slow
@pytest.mark.parametrize("marker", ["class Lock", "lake = Gym"])
def test_the_worlds_in_the_docs_have_no_finding(check, marker):
    page = (ROOT / "docs/environments.md").read_text()
    [block] = [block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if marker in block]
    assert check(f"{block}\nEnvironment = lambda **_: env") == {}


@pytest.fixture
def openenv_server():
    """Starts an OpenEnv server with one action, an integer, and returns its URL.

    `ask(reset's keywords, the connection's earlier resets)` gives the first observation, and `step` answers any action.
    """
    servers = []
    schema = json.dumps({"action": {"properties": {"n": {"type": "integer", "minimum": 0, "maximum": 1}}}}).encode()

    def serve_schema(connection, request):
        if request.path == "/schema":
            return Response(200, "OK", Headers({"Content-Length": str(len(schema))}), schema)
        return None

    def start(ask, **step):
        def handle(socket):
            resets = itertools.count()
            for request in map(json.loads, socket):
                if request["type"] == "reset":
                    data = {"observation": {"question": ask(request["data"], next(resets))}}
                elif request["type"] == "state" or (request["type"] == "step" and "n" in request["data"]):
                    data = {"observation": {"question": ""}, **step}
                else:
                    code = "VALIDATION_ERROR" if request["type"] == "step" else "UNKNOWN_TYPE"
                    socket.send(json.dumps({"type": "error", "data": {"code": code, "message": "no"}}))
                    continue
                socket.send(json.dumps({"type": "observation", "data": data}))

        servers.append(serve(handle, "127.0.0.1", 0, process_request=serve_schema))
        threading.Thread(target=servers[-1].serve_forever).start()
        return f"http://127.0.0.1:{servers[-1].socket.getsockname()[1]}"

    yield start
    for server in servers:
        server.shutdown()


def with_numbered_tasks(url):
    return f"World = OpenEnv({url!r})\noptions['tasks'] = [{{'reset': {{'number': n}}}} for n in range(8)]"


@pytest.mark.slow
def test_a_server_that_uses_the_seed_has_no_finding(check, openenv_server):
    assert check(openenv_server(lambda reset, _: reset["seed"], reward=0, done=True)) == {}


@pytest.mark.parametrize(
    ("next_question", "name", "cause"),
    [
        (lambda resets: resets, "variety", "next question from the connection"),
        (lambda resets: 7, "variety", "ignores the seed"),
        (lambda resets, numbers=itertools.count(): next(numbers) % 6, "determinism", "ignores the seed"),  # noqa: B008
    ],
    ids=["the connection's next", "always the same", "the server's next"],
)
@pytest.mark.slow
def test_a_server_that_does_not_use_the_seed_is_named_until_tasks_pick_their_questions(
    check, openenv_server, next_question, name, cause
):
    url = openenv_server(lambda reset, resets: reset.get("number", next_question(resets)), reward=0, done=True)
    findings = check(url)
    assert set(findings) == {name}
    assert cause in findings[name]["message"] + findings[name]["remedy"]
    assert check(with_numbered_tasks(url)) == {}


@pytest.mark.slow
def test_a_task_function_that_raises_beside_a_server_is_a_finding(check, openenv_server):
    url = openenv_server(lambda reset, _: "A maze.", reward=0, done=True)
    findings = check(f"World = OpenEnv({url!r})\noptions['tasks'] = lambda index: 1 / 0 if index else {{}}")
    assert "the task function raised ZeroDivisionError" in findings["episodes"]["evidence"]


@pytest.mark.slow
def test_quitting_a_server_whose_steps_cost_is_found_until_it_has_a_reward(check, openenv_server):
    url = openenv_server(lambda reset, _: "A maze.", reward=-0.1)
    findings = check(f"World = OpenEnv({url!r})")
    assert set(findings) == {"quitting", "stalling", "overrunning"}
    world = in_remedy(findings["quitting"], r"(OpenEnv\(.*?\))")
    assert "quitting" not in check(f"url = {url!r}\nWorld = {world}")
