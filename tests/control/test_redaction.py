"""What leaves an instance: secrets in every spelling are replaced, and a message over the limit is refused."""

import json
import logging
import os
import pprint
import reprlib
import traceback
from urllib.parse import urlencode

import pytest
from folders import run_in_lease, write
from processes import eventually

from rollyard import Client, Unavailable
from rollyard.control.instances.multiplexer import MessageTooLarge, Multiplexer
from rollyard.control.instances.redaction import Redactor
from rollyard.env.tools.executor import shorten
from rollyard.errors import one_line
from rollyard.protocols.openenv.frames import frame

# Made-up secrets, in which every part that must not be shown has the letters QZ.
KEY = "-----BEGIN TEST KEY-----\nQZoneQZoneQZ0123456789QZ\nQZtwoQZtwoQZ9876543210QZ\nQZ==\n-----END TEST KEY-----\n"
SECRETS = {
    "lines": KEY,
    "crlf": KEY.replace("\n", "\r\n"),
    "short lines": "QZ1\nQZ2\nQZ3",
    "quotes": "QZ'a\"QZ\\nQZ\\",
    "single quote": "QZ'aQZ'bQZ",
    "accents": "QZé  QZ😀\tQZ\x7f",
    "url": "QZ+a/QZ=QZ",
}
SPELLINGS = {
    "as it is": str,
    "JSON": lambda text: json.dumps({"key": text}),
    "JSON with its accents": lambda text: json.dumps({"key": text}, ensure_ascii=False),
    "JSON twice": lambda text: json.dumps(json.dumps(text)),
    "JSON twice, with and without accents": lambda text: json.dumps(json.dumps(text, ensure_ascii=False)),
    "repr": lambda text: repr({"key": text}),
    "repr among quotes": lambda text: repr(f'the "key" isn\'t {text}'),
    "repr of bytes": lambda text: repr(text.encode()),
    "repr in JSON": lambda text: json.dumps(repr(text)),
    "CRLF": lambda text: text.replace("\r", "").replace("\n", "\r\n"),
    "LF": lambda text: text.replace("\r\n", "\n"),
    "traceback": lambda text: "".join(traceback.format_exception(KeyError(text))),
    "one-line error": lambda text: one_line(ValueError(text)),
    "one-line repr": lambda text: one_line(KeyError(text)),
}


def redacted(text, **secrets):
    """The text as the host passes it on, after an instance has sent it in a frame."""
    sent = frame("observation", {"messages": [text]})
    return json.loads(Redactor("game", secrets).redact_frame(sent))["data"]["messages"][0]


@pytest.mark.parametrize("name", SECRETS)
def test_a_secret_is_replaced_however_it_is_escaped(name):
    secret = SECRETS[name]
    redactor = Redactor("game", {"KEY": secret})
    for spelling, spell in SPELLINGS.items():
        text = f"before {spell(secret)} after"
        assert b"QZ" not in redactor.redact_frame(frame("error", {"message": text})), spelling
        printed = "\n".join(redactor.redact_lines(line + "\n" for line in text.split("\n")))
        assert "QZ" not in printed, spelling
        assert printed.startswith("before ")
        assert printed.endswith(" after")


def test_a_secret_in_a_url_is_replaced():
    assert redacted(urlencode({"key": SECRETS["url"]}), KEY=SECRETS["url"]) == "key=[KEY]"


def test_the_lines_of_a_secret_are_replaced_one_by_one():
    numbered = "".join(f"{number}: {line}\n" for number, line in enumerate(KEY.splitlines()[1:3]))
    assert redacted(numbered, KEY=KEY) == "0: [KEY]\n1: [KEY]\n"


def test_a_key_that_was_parsed_out_of_a_secret_in_json_is_replaced():
    account = json.dumps({"private_key": KEY}, indent=2)
    assert "01234" not in redacted(pprint.pformat(json.loads(account)), ACCOUNT=account)


@pytest.mark.parametrize(
    ("secrets", "expected"),
    [
        ({"INNER": "made-up-", "OUTER": "a-made-up-password"}, "<[OUTER]>"),
        ({"OUTER": "a-made-up-password", "INNER": "password"}, "<[OUTER]>"),
        ({"LEFT": "a-made-up-", "RIGHT": "up-password"}, "<[LEFT][RIGHT]>"),
    ],
)
def test_secrets_that_overlap_leave_nothing_of_each_other(secrets, expected):
    assert redacted("<a-made-up-password>", **secrets) == expected


@pytest.mark.parametrize("secret", ["QZJXKVQZWJXQKVZJQXWK", "QZJXKVQZWJ\nXQKVZJQXWK\nJQ\nWXZQKJVXQZ"])
def test_a_secret_that_is_cut_with_a_long_result_leaves_at_most_two_characters(secret):
    redactor = Redactor("game", {"-": secret})
    for spelled in (secret, json.dumps(secret)):
        for position in range(200):
            text = shorten("a" * position + spelled + "a" * (200 - position), 140)
            shown = json.loads(redactor.redact_frame(frame("error", {"message": text})))["data"]["message"]
            assert sum(letter.isupper() for letter in shown) <= 2, shown


def test_a_secret_that_a_library_abbreviates_is_replaced():
    secret = "made-up-" + "0123456789" * 5
    assert redacted(reprlib.repr(secret), KEY=secret) == "'[KEY]...[KEY]'"


def test_a_secret_is_replaced_when_a_long_line_is_read_in_parts():
    assert list(Redactor("game", {"KEY": "made-up-word"}).redact_lines(["a made-", "up-word\n"])) == ["a [KEY]"]


def test_text_that_only_resembles_a_secret_is_left_alone():
    text = "post... postgresql is a database. QZ== short"
    assert redacted(text, URL="postgresql://me:made-up@host", KEY=KEY, SHORT="short") == text


def test_a_message_over_a_channels_limit_fails_alone():
    (host_in, guest_out), (guest_in, host_out) = os.pipe(), os.pipe()
    sizes = iter([(2 << 20) + 1, 2 << 20])
    Multiplexer(
        os.fdopen(guest_in, "rb"),
        os.fdopen(guest_out, "wb"),
        lambda channel: channel.send(bytes(next(sizes))),
        first_channel=1,
    )
    host = Multiplexer(os.fdopen(host_in, "rb"), os.fdopen(host_out, "wb"), print, first_channel=0)
    with pytest.raises(MessageTooLarge, match="the limit is 2 MiB"):
        host.open(2 << 20).receive(10)
    assert len(host.open(2 << 20).receive(10)) == 2 << 20
    host.close_output()


@pytest.mark.slow
def test_an_instance_shows_no_line_of_a_key_and_sends_no_more_than_32_mib(deploys, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("KEY", KEY)
    caplog.set_level(logging.DEBUG, "rollyard")
    with Client() as client:
        client.deploy(write(tmp_path / "game", manifest='secrets = ["KEY"]'))
        with client.lease("default/game") as lease, client.lease("default/game") as other:
            code = "print(os.environ['KEY'], 'printed'); result = [os.environ['KEY']]"
            assert run_in_lease(lease, code) == "['[KEY]\\n']"
            eventually(lambda: "printed" in caplog.text)
            assert "QZ" not in caplog.text

            other.reset(0, 0)
            with pytest.raises(Unavailable, match=r"a message of 40\.0 MiB, and the limit is 32 MiB"):
                run_in_lease(lease, "result = 'a' * (40 << 20)")
            assert other.step("hi").messages[0]["content"] == "You said hi"
