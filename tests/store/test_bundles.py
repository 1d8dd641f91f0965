"""Packing an environment's folder, and unpacking bundles that may be damaged or hostile."""

import io
import os
import stat
import subprocess
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
from folders import write
from hypothesis import given, settings
from hypothesis import strategies as st

from rollyard.control import versions
from rollyard.env.folder import Manifest
from rollyard.errors import InputError, TooLarge
from rollyard.store import bundles


def packed_names(folder):
    """The files that packing a folder includes, besides the two that every environment has."""
    bundle = zipfile.ZipFile(io.BytesIO(bundles.pack(folder, {})))
    return set(bundle.namelist()) - {"environment.py", "environment.toml"}


def make_zip(*entries, compression=zipfile.ZIP_DEFLATED):
    """A zip file's bytes. Each entry is `(name, content)` or `(name, content, mode)`."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as bundle:
        for name, content, *mode in entries:
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (mode[0] if mode else 0) << 16
            bundle.writestr(entry, content, compression)
    return buffer.getvalue()


def test_packing_honours_ignore_files_and_leaves_out_what_is_private(tmp_path):
    private = [".env", "sub/.env.local", "train.toml", ".git/config", "any-name/pyvenv.cfg", "__pycache__/x.pyc"]
    ignored = ["a.log", "out/kept.log", "sub/local.txt", "notes.md"]
    kept = ["kept.log", "sub/train.toml", "local.txt", "données/é.txt", "data.bin", "sub/a.log"]
    rules = {
        ".gitignore": "\ufeff*.log\r\n!kept.log\r\nout/\r\n*.bin\r\n!.env\r\n",
        ".rollyardignore": "/notes.md\n!data.bin",
        "sub/.gitignore": "local.txt\n!a.log",
    }
    folder = write(tmp_path / "env", **dict.fromkeys(private + ignored + kept, "x"), **rules)
    assert packed_names(folder) == set(kept)


@pytest.mark.parametrize("target", ["../outside.txt", ".env", "sub", "absent", "link"])
def test_a_link_is_packed_only_if_it_leads_to_one_of_the_versions_files(tmp_path, target):
    folder = write(tmp_path / "env", **{".env": "KEY=1", "sub/real.txt": "text", "../outside.txt": "private"})
    (folder / "alias.txt").symlink_to("sub/real.txt")
    assert packed_names(folder) == {"alias.txt", "sub/real.txt"}
    (folder / "link").symlink_to(target)
    with pytest.raises(InputError, match="is a link"):
        packed_names(folder)


def test_the_digest_follows_names_bytes_and_the_executable_bit_alone(tmp_path):
    folder = write(tmp_path / "env", **{"run.sh": "true"})
    targets = (tmp_path / str(number) for number in range(9))

    def digest():
        return bundles.unpack(bundles.pack(folder, {}), next(targets))

    first = digest()
    os.utime(folder / "run.sh", (0, 0))
    (folder / "run.sh").chmod(0o600)
    assert digest() == first
    (folder / "run.sh").chmod(0o700)
    executable = digest()
    assert os.access(tmp_path / "2/run.sh", os.X_OK)
    (folder / "run.sh").rename(folder / "other.sh")
    assert len({first, executable, digest()}) == 3


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    "entries",
    [
        [("../escaped", "x")],
        [("a/../../escaped", "x")],
        [("/escaped", "x")],
        [("..\\escaped", "x")],
        [("link", "..", stat.S_IFLNK | 0o777), ("link/escaped", "x")],
        [("r/.git/HEAD", ""), ("r/link", "../..", stat.S_IFLNK | 0o777), ("r/link/escaped", "x")],
        [("./.git/HEAD", ""), ("link", "..", stat.S_IFLNK | 0o777)],
        [("r/.git/HEAD", ""), ("r/../../escaped/", "")],
        [("pipe", "", stat.S_IFIFO)],
        [("a", "1"), ("a", "2")],
        [("a", "1"), ("a/b", "2")],
        [("a/" * 1000 + "b", "x")],
        [("x" * 300, "x")],
    ],
    ids=lambda entries: entries[-1][0][:20],
)
def test_a_bundle_cannot_leave_its_folder(tmp_path, entries):
    with pytest.raises(InputError):
        bundles.unpack(make_zip(*entries), tmp_path / "inside")
    assert {path.name for path in tmp_path.iterdir()} <= {"inside"}
    assert not any(path.is_symlink() for path in tmp_path.rglob("*"))


def test_a_link_is_never_made_through_another(tmp_path):
    link = stat.S_IFLNK | 0o777
    with pytest.raises(InputError, match="inside a link"):
        bundles.unpack(
            make_zip(("r/.git/HEAD", ""), ("r/up", "../..", link), ("r/up/escaped", "x", link)), tmp_path / "in"
        )
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.slow
def test_a_git_checkout_in_a_subfolder_is_packed_as_it_is(tmp_path):
    files = {
        ".gitignore": "*.log",
        "task/.gitignore": "build",
        "task/.env.example": "",
        "task/kept.log": "",
        "task/run": "",
    }
    folder = write(tmp_path / "env", **files)
    (folder / "task/run").chmod(0o555)
    (tmp_path / "private").mkdir()
    (tmp_path / "private/key").write_text("secret")
    (folder / "task/outside").symlink_to(tmp_path / "private")
    (folder / "task/empty").mkdir()
    commit = "git init -q && git add . && git -c user.name=t -c user.email=t@example.com commit -qm first && git gc -q"
    subprocess.run(commit, shell=True, cwd=folder / "task", check=True)
    write(folder, **{"task/build/out": "", "task/.env": "KEY=1", ".git/config": ""})

    digest = bundles.unpack(bundles.pack(folder, {}), tmp_path / "first")
    assert bundles.unpack(bundles.pack_all(tmp_path / "first"), tmp_path / "second") == digest
    copy = tmp_path / "second/task"
    names = [".env.example", ".git", ".gitignore", "empty", "kept.log", "outside", "run"]
    assert sorted(path.name for path in copy.iterdir()) == names
    assert (copy / "outside").readlink() == tmp_path / "private"
    assert (copy / "run").stat().st_mode & 0o777 == 0o555
    assert subprocess.check_output("git status --short; git log --format=%s", shell=True, cwd=copy) == b"first\n"
    assert not (tmp_path / "second/.git").exists()


def test_a_repository_with_a_link_that_leads_nowhere_is_stored_as_a_version(home):
    bundle = make_zip(("task/.git/HEAD", ""), ("task/latest", "build/output", stat.S_IFLNK | 0o777))
    (home / "versions").mkdir(parents=True)
    digest = bundles.unpack(bundle, home / "unpacked")
    versions._add_version("default", Manifest(name="bugs"), digest, [], home / "unpacked")
    assert (versions.folder_of(digest) / "task/latest").readlink() == Path("build/output")


def test_limits_hold_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(bundles, "MAX_FILES", 5)
    monkeypatch.setattr(bundles, "MAX_UNPACKED_BYTES", 1 << 20)
    too_many_files = make_zip(*[(str(number), "") for number in range(6)])
    too_many_bytes = make_zip(("zeros", bytes(2 << 20)))
    for data in (too_many_files, too_many_bytes):
        with pytest.raises(TooLarge):
            bundles.unpack(data, tmp_path / "inside")
    assert not any(tmp_path.iterdir())
    with pytest.raises(TooLarge, match="rollyardignore"):
        bundles.pack(write(tmp_path / "env", big="x" * (2 << 20)), {})


def test_a_damaged_bundle_is_refused_as_input(tmp_path):
    intact = make_zip(("a.txt", "some text" * 9), ("b/c.txt", "more"))
    refused = 0
    for index in range(len(intact)):
        truncated = intact[:index]
        flipped = intact[:index] + bytes([intact[index] ^ 0xFF]) + intact[index + 1 :]
        for number, data in enumerate((truncated, flipped)):
            try:
                bundles.unpack(data, tmp_path / f"{index}-{number}")
            except InputError:
                refused += 1
    assert refused > len(intact)
    with pytest.raises(InputError, match="deflate"):
        bundles.unpack(make_zip(("a", "x"), compression=zipfile.ZIP_BZIP2), tmp_path / "bzip")


def test_the_repositorys_own_ignore_file_counts(tmp_path):
    (tmp_path / ".git").mkdir()
    (tmp_path / ".gitignore").write_text("credentials.json\nscratch/")
    files = {"credentials.json": "", "tasks.json": ""}
    assert packed_names(write(tmp_path / "envs/one", **files)) == {"tasks.json"}
    assert "tasks.json" in packed_names(write(tmp_path / "scratch/two", **files))


def assert_unpacks_safely(data, root):
    """Check that unpacking raises nothing but `InputError`, and writes no symlink and nothing outside its folder."""
    with tempfile.TemporaryDirectory(dir=root) as scratch:
        inner = Path(scratch, "a", "b")
        inner.mkdir(parents=True)
        with suppress(InputError):
            bundles.unpack(data, inner / "files")
        found = [path for path in Path(scratch).rglob("*") if path not in (inner, inner.parent)]
        for path in found:
            assert path.is_relative_to(inner / "files")
            assert not path.is_symlink()


PATH_PARTS = st.sampled_from(["a", "b", "..", ".", "", "é", "\\", "a\x00", "x" * 300])


@pytest.mark.filterwarnings("ignore:Duplicate name")
@given(
    st.lists(
        st.tuples(
            st.lists(PATH_PARTS, min_size=1, max_size=4).map("/".join).filter(bool),
            st.binary(max_size=9),
            st.integers(0, 0xFFFF),
        )
    )
)
def test_any_names_and_modes_unpack_inside_or_are_refused(tmp_path_factory, entries):
    assert_unpacks_safely(make_zip(*entries), tmp_path_factory.getbasetemp())


@pytest.mark.slow
@settings(max_examples=1500)
@given(st.dictionaries(st.integers(0, 999), st.integers(0, 255), max_size=4), st.integers(0, 30))
def test_any_damage_unpacks_inside_or_is_refused(tmp_path_factory, changes, bytes_to_cut):
    data = bytearray(make_zip(("a/b.txt", "text " * 9), ("c", "")))
    for position, byte in changes.items():
        data[position % len(data)] = byte
    if not changes:
        data = data[: len(data) - bytes_to_cut]
    assert_unpacks_safely(bytes(data), tmp_path_factory.getbasetemp())


def test_a_file_can_be_replaced_by_an_empty_one(tmp_path):
    (tmp_path / "notes.txt").write_text("private")
    assert zipfile.ZipFile(io.BytesIO(bundles.pack(tmp_path, {"notes.txt": ""}))).read("notes.txt") == b""
