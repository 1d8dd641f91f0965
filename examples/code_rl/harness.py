"""The three stages of grading.py, as they run inside their sandboxes."""

import base64
import json
import os
import pickle
import random
import sys
from collections.abc import Iterator

COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "dict": dict}
SCALARS = {"int": lambda text: int(text, 16), "complex": complex, "bytes": bytes.fromhex}


def encode(value):
    """Answers travel as tagged JSON. A pickle would let the code that wrote it change the classes of its reader."""
    if value is None or isinstance(value, (bool, float, str)):
        return value
    if isinstance(value, (int, complex, bytes)):
        kind = next(kind for kind in (int, complex, bytes) if isinstance(value, kind))
        return [kind.__name__, {int: hex, complex: str, bytes: bytes.hex}[kind](value)]
    if isinstance(value, (Iterator, range)):
        value = list(value)
    for name, kind in COLLECTIONS.items():
        if isinstance(value, kind):
            return [name, [encode(item) for item in (value.items() if kind is dict else value)]]
    raise TypeError(f"the function returned a {type(value).__name__}, which is not plain data")


def decode(value):
    if not isinstance(value, list):
        return value
    name, content = value
    return SCALARS[name](content) if name in SCALARS else COLLECTIONS[name](map(decode, content))


def arguments(call):
    """Calls are pickled, since only the tests write them."""
    return pickle.loads(base64.b64decode(call))


def define(*scripts):
    names = {"__name__": "solution"}
    for script in scripts:
        exec(script, names)
    return names


def run_tests(names, tests, candidate):
    random.seed(0)  # so that tests with random arguments make the same calls each time
    exec(tests, {**names, "candidate": candidate})


def record(name, reference, tests):
    names, calls = define(reference), []

    def candidate(*args, **kwargs):
        calls.append(base64.b64encode(pickle.dumps((args, kwargs))).decode())
        args, kwargs = arguments(calls[-1])
        return decode(encode(names[name](*args, **kwargs)))

    run_tests(names, tests, candidate)
    assert calls, "the tests never call the function"
    return calls


def answer(name, scripts, calls):
    function = define(*scripts)[name]
    return [json.dumps(encode(function(*args, **kwargs))) for args, kwargs in map(arguments, calls.split())]


def check(name, reference, tests, calls, answers):
    assert len(answers.splitlines()) == len(calls.split()), "the code did not answer every call"
    replies = iter(answers.splitlines())
    run_tests(define(reference), tests, lambda *args, **kwargs: decode(json.loads(next(replies))))
    return []


if __name__ == "__main__":
    given = json.load(sys.stdin)
    with os.fdopen(os.dup(1), "w") as results:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # what the code prints is not a result
        stage = {"record": record, "answer": answer, "check": check}[given.pop("stage")]
        results.write("\n".join(stage(**given)))
