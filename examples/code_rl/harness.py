"""The three stages of grading.py, as they run inside their sandboxes."""

import base64
import io
import json
import os
import pickle
import random
import sys
from collections.abc import Iterator

PLAIN_DATA = {
    "builtins": {"bytearray", "complex", "dict", "frozenset", "int", "list", "range", "set", "str"},
    "collections": {"Counter", "OrderedDict", "defaultdict", "deque"},
    "datetime": {"date", "datetime", "time", "timedelta"},
    "decimal": {"Decimal"},
    "fractions": {"Fraction"},
}


class PlainData(pickle.Unpickler):
    def find_class(self, module, name):
        if name not in PLAIN_DATA.get(module, ()):
            raise TypeError(f"the function returned a {name}, which is not plain data")
        return super().find_class(module, name)


def dump(value):
    """A generator is run to its end, since it cannot leave its process."""
    return base64.b64encode(pickle.dumps(list(value) if isinstance(value, Iterator) else value)).decode()


def load(text):
    return PlainData(io.BytesIO(base64.b64decode(text))).load()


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
        calls.append(dump((args, kwargs)))
        args, kwargs = load(calls[-1])
        return load(dump(names[name](*args, **kwargs)))

    run_tests(names, tests, candidate)
    assert calls, "the tests never call the function"
    return calls


def answer(name, scripts, calls):
    function = define(*scripts)[name]
    return [dump(function(*args, **kwargs)) for args, kwargs in map(load, calls.split())]


def check(name, reference, tests, calls, answers):
    assert len(answers.split()) == len(calls.split()), "the code did not answer every call"
    replies = iter(answers.split())
    run_tests(define(reference), tests, lambda *args, **kwargs: load(next(replies)))
    return []


if __name__ == "__main__":
    given = json.load(sys.stdin)
    with os.fdopen(os.dup(1), "w") as results:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # what the code prints is not a result
        stage = {"record": record, "answer": answer, "check": check}[given.pop("stage")]
        results.write("\n".join(stage(**given)))
