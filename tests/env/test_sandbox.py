"""Sandboxes: the contract that every isolating back end must meet, and the behaviour particular to each."""

import socket
import subprocess
import sys
import tempfile
import threading
from functools import partial
from pathlib import Path

import anyio
import psutil
import pytest
from processes import eventually
from programs import IMAGE, need_image
from sandboxes import make_env, sleeping_processes, use_broker
from scripted import EnvHarness, Script, call, play, results

import rollyard
from rollyard import RollyardError, Sandbox, Tool, Unavailable
from rollyard.base.concurrency import gather
from rollyard.env.sandbox import bubblewrap, remote
from rollyard.errors import InputError

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

ENDLESS_LOOP = "print('started')\nwhile True: pass"
FORK_BOMB = "import os\nwhile True:\n    try: os.fork()\n    except OSError: pass"
DAEMON = "import os, time\nif not os.fork():\n    os.setsid()\n    if not os.fork(): time.sleep(987)\n    os._exit(0)\nos.wait()"
ENDLESS_OUTPUT = "while True: print('x' * 1000)"
HUGE_ALLOCATION = "b'x' * (8 << 30)"
COUNT_PROCESSES = "import os; print(sum(map(str.isdigit, os.listdir('/proc'))))"


@pytest.fixture(params=["plain", "coding"])
def make_sandbox(request):
    """`Sandbox`, and then the same with lasting processes and a package, which must be as well isolated."""
    if request.param == "plain":
        return Sandbox
    request.getfixturevalue("deploys")
    return partial(Sandbox, keep_processes=True, dependencies=["pytest"])


async def test_python_behaves_as_a_script(backend):
    async with Sandbox(files={"pkg/helper.py": "VALUE = 'é'"}) as box:
        result = await box.python(
            "import helper, sys\nprint(__name__, helper.VALUE, len(sys.stdin.read()))", cwd="pkg", stdin="x" * 10**6
        )
        assert result.ok
        assert result.output == "__main__ é 1000000\n"

        result = await box.python("print('before')\n1 / 0")
        assert not result.ok
        assert result.exit_code == 1
        assert result.stdout == "before\n"
        assert result.stderr.splitlines()[1:3] == ['  File "/tmp/main.py", line 2, in <module>', "    1 / 0"]

        for code, exit_code in {"exit(3)": 3, "exit()": 0, "def f(:": 1, "exit('why')": 1}.items():
            assert (await box.python(code)).exit_code == exit_code, code

        await box.python("left_open = open('a.txt', 'w'); left_open.write('kept')")
        assert await box.read("a.txt") == "kept"
        assert (await box.python("import multiprocessing as m\nprint(m.Pool(2).map(abs, [-1]))")).stdout == "[1]\n"

        first = await box.python("import random; print(random.random())")
        second = await box.python("import random; print(random.random())")
        assert first.stdout != second.stdout
        assert "Segmentation fault" in (await box.python("import ctypes; ctypes.string_at(0)")).stderr


@pytest.mark.parametrize(
    "code",
    [
        "import sys; sys.stdout.reconfigure(encoding='utf-8'); sys.stderr.reconfigure(encoding='utf-8'); print('ok')",
        "import inspect\nclass ok: pass\nprint(inspect.getsource(ok)[6:8] if __file__ and __builtins__.len else 0)",
        "import multiprocessing as m\ndef f(): return 'ok'\nif __name__ == '__main__': print(m.get_context('spawn').Pool(1).apply(f))",
        "import socket, getpass; socket.socket().bind(('localhost', 0)); getpass.getuser(); print('ok')",
        "WORD = 'ok'\nclass Last:\n    def __del__(self): print(WORD)\nlast = Last()",
        "import ctypes; ctypes.CDLL(None).puts(b'ok')",
        "import multiprocessing as m, time; big = b'x' * (120 << 20); m.Pool(4).map(time.sleep, [0.3] * 4); print('ok')",
    ],
    ids=["streams", "source", "spawn", "identity", "finaliser", "stdio", "forked memory"],
)
async def test_ordinary_programs_work(on_bubblewrap, code):
    async with Sandbox(memory="256MiB") as box:
        result = await box.python(code)
    assert result.ok, result.stderr
    assert result.stdout == "ok\n", result.stderr


async def test_a_full_broker_refuses_after_a_wait(on_bubblewrap, monkeypatch):
    monkeypatch.setattr("rollyard.env.sandbox.broker._MAX_QUEUE_SECONDS", 0.2)
    monkeypatch.setenv("ROLLYARD_SANDBOX_TOKEN", "sesame")
    with remote.broker_server("127.0.0.1", 0, "sesame", capacity=1, allow_network=False) as server:
        threading.Thread(target=server.serve_forever).start()
        use_broker(monkeypatch, f"http://127.0.0.1:{server.socket.getsockname()[1]}")
        async with Sandbox():
            with pytest.raises(Unavailable, match="--capacity"):
                await Sandbox().run("true")


async def test_failing_to_write_the_initial_files_is_an_environment_failure(on_bubblewrap):
    async def shell(episode: rollyard.Episode) -> str:
        """Look around."""
        return (await episode.sandbox.run("ls")).output

    episode = await play(make_env(shell, sandbox=lambda task: Sandbox(files={"/usr/a": ""})), call("shell"))
    assert episode.outcome == "environment_failure"
    assert "/usr/a" in episode.error


async def test_a_sandbox_that_lacks_some_of_its_initial_files_is_never_used(on_bubblewrap):
    async def look(episode: rollyard.Episode) -> str:
        """List the files."""
        return (await episode.sandbox.run("ls")).output

    environment = make_env(look, sandbox=lambda task: Sandbox(files={"number.txt": 7, "data.txt": "text"}))
    episode = await play(environment, call("look"), call("look"), "Done.")
    assert episode.outcome == "environment_failure"
    assert "its files could not be written" in episode.error


async def test_commands(backend):
    async with Sandbox() as box:
        result = await box.run("cat; yes | head -n 1; echo oops >&2; exit 4", stdin="in\n")
        assert result.stdout == "in\ny\n"
        assert result.stderr == "oops\n"
        assert result.output == "in\ny\noops\n"
        assert result.exit_code == 4
        assert (await box.run(["echo", "$HOME; ls"])).stdout == "$HOME; ls\n"
        assert "No such file" in (await box.run(["absent"])).stderr
        assert not (await box.run("ls", cwd="absent")).ok


async def test_files_go_in_and_out(backend, tmp_path):
    (tmp_path / "in/deep").mkdir(parents=True)
    (tmp_path / "in/deep/é.bin").write_bytes(bytes(range(256)) * 10_000)
    (tmp_path / "in/run").write_text("#!/bin/sh\necho ran")
    (tmp_path / "in/run").chmod(0o755)
    async with Sandbox() as box:
        await box.upload(tmp_path / "in", "copy")
        assert (await box.run("copy/run")).stdout == "ran\n"
        await box.python(
            "import os; os.symlink('/', 'copy/root'); os.symlink('/usr/bin/sh', 'copy/sh'); os.mkfifo('copy/pipe')"
        )
        await box.download("copy", tmp_path / "out")
        await box.download("copy/run", tmp_path / "one")
        with pytest.raises(FileNotFoundError):
            await box.read("absent")
        with pytest.raises(OSError, match="not a regular file"):
            await box.read("copy/pipe")
    assert sorted(path.name for path in (tmp_path / "out").rglob("*")) == ["deep", "run", "é.bin"]
    assert (tmp_path / "out/deep/é.bin").read_bytes() == (tmp_path / "in/deep/é.bin").read_bytes()
    assert (tmp_path / "one").read_text().endswith("ran")
    with pytest.raises(RollyardError, match="closed"):
        await box.read("copy/run")


def test_the_blocking_form(backend):
    with Sandbox(files={"a": b"1"}).sync as box:
        box.write("b", "2")
        assert box.run("cat a b").output == "12"
        assert box.python("print(3)").output == "3\n"
        assert box.read("b") == "2"


async def test_nothing_of_the_host_is_visible(backend, make_sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "hidden-value")
    monkeypatch.setenv("https_proxy", "http://hidden-value@127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    bubblewrap.stop()
    with socket.create_server(("127.0.0.1", 0)) as server:
        async with make_sandbox() as box:
            assert "hidden-value" not in (await box.run("env; cat /proc/*/environ")).output
            for path in (tmp_path, __file__, "/etc/shadow"):
                assert (await box.python(f"import os; print(os.path.exists({str(path)!r}))")).stdout == "False\n"
            result = await box.python(f"import socket; socket.create_connection({server.getsockname()})")
            assert "ConnectionRefusedError" in result.stderr
            assert (await box.python("import socket; print(socket.if_nameindex())")).stdout == "[(1, 'lo')]\n"
            assert (await box.python(COUNT_PROCESSES)).stdout == "2\n"  # the guest, and this code
            for path in ("/x", "/usr/x", "/dev/x", "/opt/rollyard-venv/x"):
                assert not (await box.python(f"open({path!r}, 'w')")).ok


async def test_sandboxes_share_nothing(backend, make_sandbox):
    paths = ["/work/a", "/tmp/a", "/dev/shm/a"]
    count_files = f"import os; print(sum(map(os.path.exists, {paths})))"
    listen = "import socket, time; s = socket.socket(socket.AF_UNIX); s.bind('\\0shared'); time.sleep(1)"
    async with make_sandbox() as first, make_sandbox() as second:
        assert (await first.python(f"for path in {paths}: open(path, 'w')")).ok
        assert (await first.python(count_files)).stdout == "3\n"
        assert (await second.python(count_files)).stdout == "0\n"
        listeners = await gather(partial(box.python, listen) for box in (first, second))
        assert all(result.ok for result in listeners)
    async with make_sandbox() as third:
        assert (await third.python(count_files)).stdout == "0\n"


async def test_the_code_cannot_reach_the_guest(backend, make_sandbox):
    async with make_sandbox() as box:
        await box.python("import os\nfor number in range(1, 32): os.kill(1, number)")
        await box.python(
            "import os\nfor descriptor in range(3, 1024):\n    try: os.write(descriptor, b'junk')\n    except OSError: pass"
        )
        for path in ("/proc/1/mem", "/proc/1/fd/3"):
            assert "PermissionError" in (await box.python(f"open({path!r}, 'rb')")).stderr
        assert "CapEff:\t0000000000000000" in (await box.run("cat /proc/self/status")).stdout


RUNAWAYS = {
    ENDLESS_LOOP: "started\n[stopped at the time limit of 1 s]",
    "import time; time.sleep(99)": "time limit",
    FORK_BOMB: "[stopped at the",
    HUGE_ALLOCATION: "MemoryError",
    # These two stay under a container's own limit, 80 MiB higher, at which the kernel could kill them before the guest.
    "import os, time; os.fork(); os.fork(); x = b'x' * (66 << 20); time.sleep(9)": "memory limit of 256.0MiB",
    "import mmap, time; m = mmap.mmap(-1, 272 << 20); m[::4096] = bytes(272 << 8); time.sleep(9)": "memory limit",
    ENDLESS_OUTPUT: "output limit",
    "for n in range(99): open(f'/tmp/{n}', 'wb', 0).write(bytes(1 << 20))": "No space left",
}


async def test_a_runaway_is_contained_and_reported(backend, make_sandbox):
    async with make_sandbox(memory="256MiB", disk="8MiB", processes=16) as box:
        for code, report in RUNAWAYS.items():
            timeout = 1 if "time limit" in report or code == FORK_BOMB else 20
            result = await box.python(code, timeout=timeout)
            assert report in result.output, code
            assert not result.ok, code
            assert len(result.output) < 1.1e6, code
            assert result.timed_out == ("time limit" in result.output), code
            assert (await box.python(COUNT_PROCESSES)).stdout == "2\n", code  # the guest, and this code
        result = await box.python("import os, time\nfor _ in range(99):\n    if not os.fork(): time.sleep(9)")
        assert "BlockingIOError" in result.output


async def test_processes_last_for_one_execution_by_default(backend):
    async with Sandbox() as box:
        result = await box.python(DAEMON)
        assert result.ok
        assert result.output == "[stopped 1 process left running]"
        assert (await box.python(COUNT_PROCESSES)).stdout == "2\n"


async def test_closing_a_sandbox_stops_its_execution(backend, make_sandbox):
    async with anyio.create_task_group() as group:

        async def sleep():
            async with make_sandbox() as box:
                await box.run(["sleep", "987"], timeout=1000)

        group.start_soon(sleep)
        await anyio.to_thread.run_sync(eventually, sleeping_processes)
        group.cancel_scope.cancel()
    eventually(lambda: not sleeping_processes())


async def test_a_cancelled_call_neither_delays_nor_corrupts_the_next_result(backend, make_sandbox):
    async with make_sandbox() as box:
        with anyio.move_on_after(0.3):
            await box.run("sleep 987; echo first", timeout=1000)
        assert (await box.run("echo second")).stdout == "second\n"


@pytest.mark.parametrize("backend", ["bubblewrap", "podman"], indirect=True)
@pytest.mark.parametrize("options", ["", "keep_processes=True, dependencies=['pytest']"], ids=["plain", "coding"])
def test_nothing_survives_the_death_of_the_host(backend, deploys, options):
    program = f"import rollyard; rollyard.Sandbox({options}).sync.run('sleep 987 & sleep 987', timeout=999)"
    with subprocess.Popen([sys.executable, "-c", program]) as host:
        eventually(sleeping_processes)
        arguments = [word for child in psutil.Process(host.pid).children() for word in child.cmdline()]
        host.kill()
    eventually(lambda: not sleeping_processes())
    if backend == "podman":
        [name] = [word.removeprefix("--") for word in arguments if word.startswith("--name=")]
        list_containers = ["podman", "ps", "--all", "--quiet", f"--filter={name}"]
        eventually(lambda: not subprocess.check_output(list_containers))


@pytest.mark.parametrize("backend", ["podman"], indirect=True)
def test_a_container_ends_with_a_host_that_had_not_read_its_reply(backend):
    program = """
import select, time
from rollyard.env.sandbox import container, spec
link = container.start("podman", spec.SandboxSpec())
link.send(b'{"action": "names", "path": "/"}')
select.select([link._incoming], [], [])
print(flush=True)
time.sleep(99)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as host:
        host.stdout.readline()
        [podman] = psutil.Process(host.pid).children()
        [name] = [word.removeprefix("--name=") for word in podman.cmdline() if word.startswith("--name=")]
        host.kill()
    try:
        eventually(lambda: not subprocess.check_output(["podman", "ps", "--all", "--quiet", f"--filter=name={name}"]))
    finally:
        subprocess.run(["podman", "rm", "--force", name], capture_output=True)


async def test_an_image_takes_the_first_back_end_that_can_run_it():
    need_image()
    async with Sandbox(image=IMAGE) as box:
        assert await box.read("/marker") == "from the image\n"


async def test_the_network_is_there_when_asked_for(on_bubblewrap):
    with socket.create_server(("127.0.0.1", 0)) as server:
        async with Sandbox(network=True) as box:
            assert (await box.python(f"import socket; socket.create_connection({server.getsockname()})")).ok


async def test_the_code_cannot_make_namespaces_of_its_own(on_bubblewrap, make_sandbox):
    async with make_sandbox() as box:
        assert (await box.python("import ctypes; print(ctypes.CDLL(None).unshare(0x10000000))")).stdout == "-1\n"


def test_it_works_for_an_ordinary_user(on_bubblewrap):
    """Under root, the program switches to `nobody` only after loading its files, which that user may not read."""
    program = """
import os, rollyard.env.sandbox.sandbox, rollyard.env.sandbox.bubblewrap as bubblewrap
bubblewrap.guest_program("")
box = rollyard.Sandbox(processes=4).sync
if os.getuid() == 0:
    os.setgroups([]); os.setgid(65534); os.setuid(65534)
with box:
    print(box.python("import os, time\\nfor _ in range(9):\\n    if not os.fork(): time.sleep(9)").output)
"""
    process = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True, check=True)
    assert "stopped 3 processes" in process.stdout


@pytest.mark.parametrize(
    "options",
    [
        {"memory": 512},
        {"memory": "lots"},
        {"image": "--privileged"},
        {"processes": 0},
        {"dependencies": ["./local"]},
        {"dependencies": "pytest"},
        {"repository": "absent"},
    ],
)
def test_invalid_options_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Sandbox(**options)


async def test_running_without_isolation_needs_an_explicit_opt_in(monkeypatch):
    bubblewrap.stop()
    monkeypatch.setenv("PATH", "")
    with pytest.raises(RollyardError, match=r"(?s)Install bubblewrap.*podman: it is not installed"):
        rollyard.train(make_env("python"), model="./never-loaded")
    monkeypatch.setenv("ROLLYARD_SANDBOX", "none")
    with pytest.raises(InputError, match="unsafe-no-isolation"):
        await play(make_env("python"))
    monkeypatch.setenv("ROLLYARD_SANDBOX", "unsafe-no-isolation")
    episode = await play(
        make_env(Tool("python", timeout=0.5)),
        call("python", code="import os; print(os.getcwd())"),
        call("python", code=ENDLESS_LOOP),
        "Done.",
    )
    assert not Path(results(episode)[0].strip()).exists()
    assert "time limit" in results(episode)[1]


async def test_the_python_tool_shares_a_sandbox_with_its_episode_alone(on_bubblewrap):
    def log_is_complete(episode):
        return episode.sandbox.sync.read("log") == "7ab"

    def append(letter, delay):
        return call("python", code=f"import time; time.sleep({delay}); open('log', 'a').write('{letter}')")

    script = Script(append("a", 0.1) + append("b", 0), call("python", code="print(1)\nundefined"), "Done.")
    environment = make_env(
        "python", sandbox=lambda task: Sandbox(files={"log": task["seed"]}), rewards=[log_is_complete]
    )
    async with EnvHarness(environment) as table:
        for episode in await gather([partial(table.play, script)] * 3):
            assert episode.reward == 1
            assert results(episode)[:2] == ["(no output)", "(no output)"]
            assert episode.calls[2].error.startswith("1\nTraceback")


async def test_a_sandbox_that_is_lost_is_retried_not_scored(on_bubblewrap):
    killed = []

    def kill_once(messages):
        if not killed:
            killed.extend(psutil.Process(bubblewrap._servers[bubblewrap._ServerKey()].process.pid).children())
            killed[0].kill()
            psutil.wait_procs(killed, 10)
        return call("python", code="print(2)")

    episode = await play(make_env("python"), call("python", code="print(1)"), kill_once, "Done.")
    assert episode.outcome == "completed"
    assert episode.retries == 1
    assert results(episode) == ["1\n", "2\n"]


async def test_a_url_sends_the_tool_and_the_grading_to_the_broker(broker_url, monkeypatch):
    def runs_in_a_sandbox(episode):
        with Sandbox().sync as box:
            return box.python("pass").ok

    bubblewrap.stop()
    monkeypatch.setenv("PATH", "")  # so that no sandbox can be made here
    monkeypatch.setenv("BROKER_TOKEN", "sesame")
    tools = {"python": {"url": broker_url, "token_env": "BROKER_TOKEN"}}
    episode = await play(make_env(rewards=[runs_in_a_sandbox]), call("python", code="print(1)"), "Done.", tools=tools)
    assert results(episode) == ["1\n"]
    assert episode.reward == 1

    with pytest.raises(Unavailable, match="--allow-network"):
        await Sandbox(network=True).run("true")
    monkeypatch.setenv("BROKER_TOKEN", "guess")
    with pytest.raises(InputError, match="refuses the token in BROKER_TOKEN"):
        await play(make_env(), tools=tools)
    monkeypatch.delenv("BROKER_TOKEN")
    with pytest.raises(InputError, match="BROKER_TOKEN"):
        await play(make_env(), tools=tools)


async def test_a_thousand_mixed_episodes_leave_nothing_behind(on_bubblewrap, tmp_path, monkeypatch):
    runaway_code = {1: ENDLESS_LOOP, 2: FORK_BOMB, 3: ENDLESS_OUTPUT}
    ordinary_code = ["print(1)", "1 / 0", DAEMON, HUGE_ALLOCATION, "open('/tmp/left', 'w').write('x')"]
    slots = anyio.Semaphore(32)
    outcomes = []

    def resources_in_use():
        process = psutil.Process()
        return (
            len(process.children(recursive=True)),
            process.num_fds(),
            threading.active_count(),
            list(Path(tempfile.gettempdir()).iterdir()),
        )

    async def run_episode(number):
        """Three episodes in a hundred run away, and one in seven is cancelled if it lasts beyond a short delay."""
        code = runaway_code.get(number % 100, ordinary_code[number % 5])
        cancel_after = 0.002 * (number % 50) if number % 7 == 0 else None
        async with slots:
            with anyio.move_on_after(cancel_after):
                episode = await table.play(Script(call("python", code=code), "Done."))
                outcomes.append(episode.outcome)

    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    async with EnvHarness(make_env(Tool("python", timeout=0.2))) as table:
        await anyio.sleep(0.2)
        before = resources_in_use()
        await gather(partial(run_episode, number) for number in range(1000))
    assert set(outcomes) == {"completed"}
    assert 850 < len(outcomes) < 1000
    eventually(lambda: all(now <= then for now, then in zip(resources_in_use(), before, strict=True)))


def test_many_sandboxes_fit_under_a_low_limit_on_open_files(on_bubblewrap):
    program = """
import resource, rollyard
resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
boxes = [rollyard.Sandbox().sync for _ in range(100)]
assert all(box.python("pass").ok for box in boxes)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
