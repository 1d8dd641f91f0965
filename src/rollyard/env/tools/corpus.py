"""A BM25 index of the user's documents, cached on disk until they change."""

import hashlib
import logging
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import bm25s
import numpy as np

from rollyard.base.home import home
from rollyard.base.rows import MAX_FILE_CHARACTERS, read_rows
from rollyard.base.textfiles import read_text
from rollyard.errors import InputError

log = logging.getLogger(__name__)
logging.getLogger("bm25s").setLevel(logging.WARNING)  # bm25s sets its logger to DEBUG

_CACHE_FORMAT = 1
_DOCUMENT_SUFFIXES = (".md", ".rst", ".txt")
_MAX_PASSAGE_WORDS = 150


class Index:
    """A searchable index of a file or a folder. It is loaded from the cache, or built there first."""

    def __init__(self, corpus: Path) -> None:
        files = _corpus_files(corpus)
        folder = _cache_folder(files)
        if not folder.exists():
            _build_index(corpus, files, folder)
        self._bm25 = bm25s.BM25.load(folder, show_progress=False)
        self._offsets = np.load(folder / "ends.npy")
        self._text = np.memmap(folder / "passages.txt", mode="r")

    def find(self, query: str, count: int) -> list[str]:
        """The `count` best passages that share a word with the query. A tie goes to the earlier passage."""
        [words] = _tokenize([query])
        if not words:
            return []
        scores = self._bm25.get_scores(words)
        [matches] = scores.nonzero()
        best = matches[np.argsort(-scores[matches], kind="stable")[:count]]
        return [bytes(self._text[self._offsets[index] : self._offsets[index + 1]]).decode() for index in best]


def passage(row: Any, where: str) -> str:
    """A row as a passage: its `text` or `contents`, under its `title`. A string is its own text."""
    if isinstance(row, Mapping):
        fields = {str(key).strip().casefold(): value for key, value in row.items()}
    else:
        fields = {"text": row}
    text = fields.get("text", fields.get("contents"))
    if not isinstance(text, str):
        raise InputError(f'{where}: no "text" or "contents" field that holds text (found {", ".join(fields):.200})')
    return f"{fields['title']}\n{text}" if fields.get("title") else text


def _cache_folder(files: list[Path]) -> Path:
    """Where the index of these files is cached. A change to any of them gives another folder."""
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    digest = hashlib.sha256(repr((_CACHE_FORMAT, bm25s.__version__, stamps)).encode()).hexdigest()
    return home() / "cache" / "search" / digest[:32]


def _corpus_files(corpus: Path) -> list[Path]:
    """The files to index: the corpus itself, or the documents under it if it is a folder."""
    if not corpus.exists():
        raise InputError(f"{corpus}: no such corpus")
    if not corpus.is_dir():
        return [corpus]
    visible = (file for file in corpus.rglob("*") if not _is_hidden(file.relative_to(corpus)))
    return sorted(file for file in visible if file.suffix.lower() in _DOCUMENT_SUFFIXES and file.is_file())


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") for part in path.parts)


def _read_passages(corpus: Path, file: Path) -> Iterator[str]:
    """A file's passages: one per row, or a document split into chunks, between paragraphs where possible."""
    if file.suffix.lower() not in _DOCUMENT_SUFFIXES:
        yield from (passage(row, f"{file} {where}") for where, row in read_rows(file, "text", "contents"))
        return
    chunks: list[list[str]] = []
    for paragraph in re.split(r"\n\s*\n", read_text(file, MAX_FILE_CHARACTERS)):
        words = paragraph.split()
        if chunks and len(chunks[-1]) + len(words) <= _MAX_PASSAGE_WORDS:
            chunks[-1] += words
        else:
            chunks += (words[start : start + _MAX_PASSAGE_WORDS] for start in range(0, len(words), _MAX_PASSAGE_WORDS))
    title = file.name if file == corpus else file.relative_to(corpus).as_posix()
    yield from (f"{title}\n{' '.join(words)}" for words in chunks)


def _tokenize(texts: list[str]) -> list[list[str]]:
    """Split each text into words. Single letters and digits count, as in "vitamin C" or "gate 7"."""
    words: list[list[str]] = bm25s.tokenize(texts, token_pattern=r"\w+", return_ids=False, show_progress=False)
    return words


def _build_index(corpus: Path, files: list[Path], folder: Path) -> None:
    passages = [text for file in files for text in _read_passages(corpus, file)]
    words = _tokenize(passages)
    if not any(words):
        raise InputError(f"{corpus} holds no text; in a folder, the files read are {', '.join(_DOCUMENT_SUFFIXES)}")
    log.info("Indexing %d passages of %s", len(passages), corpus)
    bm25 = bm25s.BM25()
    bm25.index(words, show_progress=False)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        built = Path(scratch, "index")
        bm25.save(built, show_progress=False)
        with (built / "passages.txt").open("wb") as file:
            sizes = [file.write(text.encode(errors="replace")) for text in passages]
        np.save(built / "ends.npy", np.cumsum([0, *sizes]))
        with suppress(OSError):  # another run has just built the same one
            built.rename(folder)
