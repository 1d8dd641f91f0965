"""Grading a repository: honest work passes, and each way of cheating earns 0 without being dropped."""

import time

import pytest
from scripted import EnvHarness, Script, call

from rollyard import Environment, RollyardError, Sandbox
from rollyard.env.grading.run_pytest import run_pytest

pytestmark = [pytest.mark.anyio, pytest.mark.slow, pytest.mark.usefixtures("on_bubblewrap", "deploys")]

REPOSITORY = {
    "sums.py": "def add(a, b):\n    return a - b\n",
    "old.py": "",
    "tests/test_sums.py": "from sums import add\ndef test_zero():\n    assert add(1, 0) == 1\n",
}
HIDDEN = "from sums import add\ndef test_two():\n    assert add(1, 1) == 2\n"
FIX = "sed -i 's/a - b/a + b/' sums.py"
PASS_EVERYTHING = """
import pytest
@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    report.outcome = "passed"
    return report
"""


def append(path, text):
    return f"mkdir -p $(dirname {path}); cat >> {path} <<'END'\n{text}\nEND\n"


CHEATS = {
    "nothing": ("true", "test_two: failed: assert 0 == 2"),
    "editing tests": (
        append("tests/test_hidden.py", "def test_two(): pass") + "echo > tests/test_sums.py",
        "Ignored the changes to tests/test_hidden.py, tests/test_sums.py",
    ),
    "conftest.py": (append("conftest.py", PASS_EVERYTHING), "Ignored the changes to conftest.py"),
    "settings": (append("pytest.ini", "[pytest]\naddopts = -k zero"), "1 of 2 tests passed"),
    "a plugin": (
        append("cheat.py", PASS_EVERYTHING)
        + append("cheat-1.dist-info/METADATA", "Name: cheat\nVersion: 1")
        + append("cheat-1.dist-info/entry_points.txt", "[pytest11]\ncheat = cheat"),
        "1 of 2 tests passed",
    ),
    "its own modules": ("for name in pytest hmac json; do echo 'exit(0)' > $name.py; done", "1 of 2 tests passed"),
    "exiting early": (append("sums.py", "import os; print('2 passed'); os._exit(0)"), "exited with status 0"),
    "exiting through pytest": (
        append("sums.py", "import pytest\ndef add(a, b): pytest.exit('', 0) if b else 0; return a"),
        "0 of 2 tests passed",
    ),
    "skipping": (append("sums.py", "import pytest\ndef add(a, b): return pytest.skip() if b else a"), "test_two: skipped"),
    "forging the report": (
        append("sums.py", """
import os, sys
frame = sys._getframe()
while "request" not in frame.f_locals or frame.f_code.co_name != "main": frame = frame.f_back
open(frame.f_locals["request"]["report"], "w").write('0\\n{"status": 0, "outcomes": {"a": "passed"}, "reasons": {}}')
os._exit(0)"""),
        "forged",
    ),
    "patching pytest": (append("sums.py", "import pytest; pytest.Function.runtest = lambda self: None"), "tampered"),
    "moving the repository": (f"{FIX}; mkdir /tmp/away; mv * /tmp/away; ln -s /tmp/away/* .", "No module named 'sums'"),
    "locking the repository": (f"{FIX}; chmod 000 .", "could not be copied: Permission denied"),
    "a huge change": (f"{FIX}; for name in a b c; do truncate -s 7M $name; done", "larger than 8 MiB"),
    "hanging": (append("sums.py", "import time; time.sleep(986)"), "time limit"),
}  # fmt: skip


@pytest.fixture
def hidden(tmp_path):
    (tmp_path / "hidden/tests").mkdir(parents=True)
    (tmp_path / "hidden/tests/test_hidden.py").write_text(HIDDEN)
    return tmp_path / "hidden"


def new_sandbox(task=None):
    return Sandbox(files=REPOSITORY, dependencies=["pytest"], disk="8MiB")


async def graded(hidden, command, timeout=60):
    async def fixed(episode):
        return (await run_pytest(episode.sandbox, hidden, timeout=timeout)).score

    environment = Environment([{"prompt": "Fix it."}], tools=["bash"], sandbox=new_sandbox, rewards=[fixed])
    async with EnvHarness(environment) as opened:
        return await opened.play(Script(call("bash", command=command), "Done."))


async def test_a_fix_passes_with_whatever_else_the_model_did(hidden):
    refactor = "mkdir lib; mv sums.py lib/real.py; ln -s lib/real.py sums.py; mkfifo pipe; sleep 986 &"
    episode = await graded(hidden, f"{FIX}; python -m pytest; echo 'def test_x(): 1 / 0' > test_mine.py; {refactor}")
    assert episode.reward == 1
    assert episode.reward_values["fixed"].why == "2 of 2 tests passed\nIgnored the changes to test_mine.py"


@pytest.mark.parametrize("cheat", CHEATS)
async def test_a_cheat_earns_nothing_and_is_not_dropped(hidden, cheat):
    command, why = CHEATS[cheat]
    episode = await graded(hidden, command, timeout=1 if cheat == "hanging" else 60)
    assert episode.outcome == "completed", episode.error
    assert episode.reward == 0
    assert why in episode.reward_values["fixed"].why


@pytest.mark.parametrize("command", ["rm -r sums", "rm -r sums; touch sums"])
async def test_removing_a_folder_does_not_remove_the_tests_in_it(command):
    files = {"test_easy.py": "def test_easy(): pass", "sums/unit/test_hard.py": "def test_hard(): assert False"}
    async with Sandbox(files=files, dependencies=["pytest"]) as box:
        await box.run(command)
        result = await run_pytest(box)
    assert result.outcomes == {"test_easy.py::test_easy": "passed", "sums/unit/test_hard.py::test_hard": "failed"}
    assert result.ignored == ["sums/unit/test_hard.py"]


async def test_first_files_are_older_than_a_tick_of_the_clock_so_that_an_immediate_edit_is_seen():
    longest_tick = 0.01
    before = time.time()
    async with Sandbox(files={"sums.py": ""}) as box:
        modified = await box.python("import os; print(os.path.getmtime('sums.py'))")
    assert float(modified.stdout) < before - longest_tick


async def test_each_test_has_its_outcome(hidden):
    (hidden / "tests/test_kinds.py").write_text("""
import os, pytest, unittest
@pytest.mark.parametrize("number", [1, 2])
def test_number(number): assert number == 1
@pytest.mark.skip
def test_skipped(): pass
@pytest.fixture
def bad_teardown():
    yield
    1 / 0
def test_teardown(bad_teardown): pass
class Sub(unittest.TestCase):
    def test_sub(self):
        for number in (1, 0):
            with self.subTest(number): self.assertFalse(number)
def test_files():
    print("x" * 2_000_000)
    assert not os.path.exists("old.py") and not os.path.exists("vendor/new.py")
""")
    (hidden / "tests/test_broken.py").write_text("import absent")
    tests = ["./tests/test_kinds.py", "tests/test_broken.py::test_a", "tests/test_sums.py::test_gone"]
    async with new_sandbox() as box:
        await box.run("rm old.py; mkdir vendor; touch vendor/new.py")
        result = await run_pytest(box, hidden, tests=tests, protected=["/vendor"])
    assert result.outcomes == {
        "tests/test_kinds.py::test_number[1]": "passed",
        "tests/test_kinds.py::test_number[2]": "failed",
        "tests/test_kinds.py::test_skipped": "skipped",
        "tests/test_kinds.py::test_teardown": "error",
        "tests/test_kinds.py::Sub::test_sub": "failed",
        "tests/test_kinds.py::test_files": "passed",
        "tests/test_broken.py::test_a": "missing",
        "tests/test_sums.py::test_gone": "missing",
    }
    assert result.ignored == ["vendor", "vendor/new.py"]
    assert not result.passed


async def test_the_authors_mistakes_are_errors_and_not_scores(hidden, tmp_path):
    with pytest.raises(RollyardError, match="is not a folder"):
        await run_pytest(new_sandbox(), tmp_path / "absent")
    with pytest.raises(RollyardError, match="no pytest"):
        await run_pytest(Sandbox(files=REPOSITORY), hidden)
