"""Writers of one tool call in each format: the inverses of the parsers."""

import json
from typing import Any

from rollyard.chat.call_tags import CALL, END_CALL
from rollyard.chat.parsers import GEMMA_QUOTE

Arguments = dict[str, Any]


def hermes(name: str, arguments: Arguments) -> str:
    return f"{CALL}{as_json({'name': name, 'arguments': arguments})}{END_CALL}"


def qwen3_xml(name: str, arguments: Arguments) -> str:
    parameters = "".join(f"<parameter={key}>\n{_unquoted(value)}\n</parameter>\n" for key, value in arguments.items())
    return f"{CALL}\n<function={name}>\n{parameters}</function>\n{END_CALL}"


def llama3_json(name: str, arguments: Arguments) -> str:
    return as_json({"name": name, "parameters": arguments})


def glm(name: str, arguments: Arguments) -> str:
    pairs = (f"<arg_key>{key}</arg_key><arg_value>{_unquoted(value)}</arg_value>" for key, value in arguments.items())
    return f"{CALL}{name}{''.join(pairs)}{END_CALL}"


def gemma4(name: str, arguments: Arguments) -> str:
    return f"<|tool_call>call:{name}{_gemma_value(arguments)}<tool_call|>"


def mistral(name: str, arguments: Arguments) -> str:
    return f"[TOOL_CALLS]{name}[ARGS]{as_json(arguments)}"


def deepseek_v3(name: str, arguments: Arguments) -> str:
    return _deepseek_block(f"function<｜tool▁sep｜>{name}\n```json\n{as_json(arguments)}\n```")


def deepseek_v3_1(name: str, arguments: Arguments) -> str:
    return _deepseek_block(f"{name}<｜tool▁sep｜>{as_json(arguments)}")


def deepseek_v4(name: str, arguments: Arguments) -> str:
    lines = ["<｜DSML｜ calls>", f'<｜DSML｜ invoke name="{name}">']
    for key, value in arguments.items():
        is_string = as_json(isinstance(value, str))
        lines.append(f'<｜DSML｜ parameter name="{key}" string="{is_string}">{_unquoted(value)}</｜DSML｜ parameter>')
    return "\n".join([*lines, "</｜DSML｜ invoke>", "</｜DSML｜ calls>"])


def lfm2(name: str, arguments: Arguments) -> str:
    return f"<|tool_call_start|>[{_python_call(name, arguments)}]<|tool_call_end|>"


def olmo3(name: str, arguments: Arguments) -> str:
    return f"<function_calls>{_python_call(name, arguments)}</function_calls>"


def harmony(name: str, arguments: Arguments) -> str:
    return f" to=functions.{name}<|channel|>commentary json<|message|>{as_json(arguments)}"


def muse(name: str, arguments: Arguments) -> str:
    lines = [f" to={name}<|message|><atem:function_calls>", f'<atem:invoke name="{name}">']
    lines += [f'<atem:parameter name="{key}">{_unquoted(value)}</atem:parameter>' for key, value in arguments.items()]
    return "\n".join([*lines, "</atem:invoke>", "</atem:function_calls>"])


def inkling(name: str, arguments: Arguments) -> str:
    call = json.dumps({"name": name, "args": arguments}, ensure_ascii=False, separators=(",", ":"))
    return f"{name}<|content_invoke_tool_json|>{call}"


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _unquoted(value: object) -> str:
    return value if isinstance(value, str) else as_json(value)


def _gemma_value(value: object) -> str:
    if isinstance(value, str):
        return f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma_value, value)) + "]"
    return as_json(value)


def _deepseek_block(call: str) -> str:
    return f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"


def _python_call(name: str, arguments: Arguments) -> str:
    keywords = ", ".join(f"{key}={as_json(value)}" for key, value in arguments.items())
    return f"{name}({keywords})"
