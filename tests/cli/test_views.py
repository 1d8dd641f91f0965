"""How a transcript is shown in the terminal."""

from rollyard.cli.views import show_messages


def test_a_call_that_could_not_be_read_is_shown_as_malformed(capsys):
    calls = [
        {"function": {"name": "add", "arguments": '{"a": 1}'}},
        {"function": {"name": "", "arguments": "{}"}},
    ]
    show_messages([{"role": "assistant", "tool_calls": calls}])
    assert capsys.readouterr().out.split() == ["assistant", 'add({"a":', "1})", "(a", "malformed", "tool", "call)"]
