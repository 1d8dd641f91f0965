"""How each family of models writes a reply, and a small tokenizer with that family's tags for each of trl's templates."""

import importlib.util
import json
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = sorted(file.stem for file in FOLDER.glob("*.jinja"))
PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "The sum."}}}
TOOLS = [{"type": "function", "function": {"name": "calc", "description": "Does sums.", "parameters": PARAMETERS}}]
REASONING = "Hmm, hello."


class Family(NamedTuple):
    """What a model writes to call `calc` on "1+1", and to answer."""

    tool_format: str
    call: str
    end: str = "<|im_end|>"
    end_of_calls: str = ""
    """If it is not `end`."""
    reasoning: tuple[str, str] = ("<think>", "</think>")
    answer: str = "{}"
    tags: tuple[str, ...] = ()
    """Those that the tokenizer has, though the template may not write them."""


HERMES = '<tool_call>\n{"name": "calc", "arguments": {"text": "1+1"}}\n</tool_call>'
XML = "<tool_call>\n<function=calc>\n<parameter=text>\n1+1\n</parameter>\n</function>\n</tool_call>"
GLM = "<tool_call>calc<arg_key>text</arg_key><arg_value>1+1</arg_value></tool_call>"
DEEPSEEK = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
DEEPSEEK_END = "<｜end▁of▁sentence｜>"
PROMPTED = "hermes, with prompted tools"

FAMILIES = {
    "gptoss": Family(
        "harmony",
        ' to=functions.calc<|channel|>commentary json<|message|>{"text": "1+1"}',
        end="<|return|>",
        end_of_calls="<|call|>",
        reasoning=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        answer="<|channel|>final<|message|>{}",
        tags=("<|constrain|>",),
    ),
    "gemma4|diffusion_gemma": Family(
        "gemma4",
        '<|tool_call>call:calc{text:<|"|>1+1<|"|>}<tool_call|>',
        end="<turn|>",
        end_of_calls="<|tool_response>",
        reasoning=("<|channel>thought\n", "\n<channel|>"),
    ),
    "glm": Family("glm", GLM, end="<|user|>", end_of_calls="<|observation|>"),
    "laguna": Family("glm", GLM, end="</assistant>"),
    "mistral_(large|medium)": Family(
        "mistral", '[TOOL_CALLS]calc[ARGS]{"text": "1+1"}', end="</s>", reasoning=("[THINK]", "[/THINK]")
    ),
    "deepseekv4": Family(
        "deepseek_v4",
        '\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name="calc">\n'
        '<｜DSML｜ parameter name="text" string="true">1+1</｜DSML｜ parameter>\n</｜DSML｜ invoke>\n</｜DSML｜ calls>',
        end=DEEPSEEK_END,
    ),
    "deepseekv3_v[56]": Family(
        "deepseek_v3_1, with prompted schemas", DEEPSEEK.format('calc<｜tool▁sep｜>{"text": "1+1"}'), end=DEEPSEEK_END
    ),
    "deepseekv3": Family(
        "deepseek_v3, with prompted schemas",
        DEEPSEEK.format('function<｜tool▁sep｜>calc\n```json\n{"text": "1+1"}\n```'),
        end=DEEPSEEK_END,
    ),
    "deepseek_r1_distill": Family(PROMPTED, HERMES, end=DEEPSEEK_END),
    "lfm2": Family(
        "lfm2",
        "<|tool_call_start|>[calc(text='1+1')]<|tool_call_end|>",
        tags=("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
    "olmo3_instruct": Family("olmo3", '<function_calls>calc(text="1+1")</function_calls>'),
    "muse": Family(
        "muse",
        ' to=calc<|message|><atem:function_calls>\n<atem:invoke name="calc">\n'
        '<atem:parameter name="text">1+1</atem:parameter>\n</atem:invoke>\n</atem:function_calls>',
        end="<|eot|>",
        reasoning=(" to=self<|message|>", "<|eom|><|start|>assistant"),
        answer=" to=user<|message|>{}",
    ),
    "inkling": Family(
        "inkling",
        'calc<|content_invoke_tool_json|>{"name":"calc","args":{"text":"1+1"}}<|end_message|>',
        end="<|content_model_end_sampling|>",
        reasoning=("<|content_thinking|>", "<|end_message|><|message_model|>"),
        answer="<|content_text|>{}<|end_message|>",
    ),
    "qwen3_([568]|coder)|nemotron": Family("qwen3_xml", XML),
    "qwen3|qwen2_5(?!_vl)": Family("hermes", HERMES),
    "llama3_[12](?!_v2)": Family("llama3_json", '{"name": "calc", "parameters": {"text": "1+1"}}', end="<|eot_id|>"),
    "llama3": Family(PROMPTED, HERMES, end="<|eot_id|>"),
    "gemma": Family(PROMPTED, HERMES, end="<end_of_turn>"),
    "mistral|llava": Family(PROMPTED, HERMES, end="</s>"),
    "idefics|smolvlm": Family(PROMPTED, HERMES, end="<end_of_utterance>"),
    "phi3|phi4_mini": Family(PROMPTED, HERMES, end="<|end|>"),
    "cohere2": Family(PROMPTED, HERMES, end="<|END_RESPONSE|>"),
    "cohere": Family(PROMPTED, HERMES, end="<|END_OF_TURN_TOKEN|>"),
    "": Family(PROMPTED, HERMES),
}
"""By a regex for the start of a template's name. The first that matches counts."""

_SPECIAL = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>')
_NOT_SPECIAL = re.compile(
    r"<｜\w[^｜]*｜>|｜DSML｜|</?(?:think|tool_call|tool_response|arg_key|arg_value|function_calls)>"
)
_MERGES = [("h", "e"), ("l", "l"), ("ll", "o"), ("he", "llo")]


def family_of(template):
    return next(family for pattern, family in FAMILIES.items() if re.match(pattern, template))


@cache
def tokenizer(template):
    """A byte-level tokenizer with a token for each tag of the template. As in DeepSeek's own, some are not special."""
    family = family_of(template)
    source = (FOLDER / f"{template}.jinja").read_text()
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(left + right for left, right in _MERGES)]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, _MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", family.end, *family.tags, *_SPECIAL.findall(source)])
    markup = _NOT_SPECIAL.findall(source)
    if "r1_distill" in template:  # these models have Qwen's and Llama's vocabularies, with no tokens for calls
        markup = [tag for tag in markup if not tag.startswith("<｜tool")]
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in markup])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=family.end, chat_template=source
    )


def stock_render(template, messages, tools=TOOLS, **variables):
    """The prompt that transformers renders, with each message in the shape that this template takes."""
    messages = json.loads(json.dumps(messages))
    for message in messages:
        if reasoning := message.get("reasoning_content"):
            message["thinking"] = reasoning
        if not re.match(r"deepseekv3(?!.*training)", template):
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        if re.match("idefics|smolvlm|llava", template):
            message["content"] = [{"type": "text", "text": message["content"]}]
        if template.startswith("inkling") and not message["content"]:
            del message["content"]
    options = {"tools": tools or None, "add_generation_prompt": True, "tokenize": False}
    return tokenizer(template).apply_chat_template(messages, **options | variables)
