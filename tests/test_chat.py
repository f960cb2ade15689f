"""The chat template, against the strings of RWKV's own description of it."""

import itertools
import json

import pytest
from hypothesis import given, settings, strategies

from jax_rwkv import chat, tokenizer

BYTES = tokenizer.load("bytes")
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"a": "é"}}}]
TOOL_LIST = (
    'System: Tools:\n[\n{"name":"add","parameters":{"a":"é"}}\n]\nReturn only a JSON function call.'
)
CALL = '```json\n{"name":"add","arguments":{"a":1}}\n```'
CALLED = {"function": {"name": "add", "arguments": '{"a": 1}'}, "id": "x", "type": "function"}


@pytest.fixture(scope="module")
def world():
    return tokenizer.load("world")


def turns(*texts):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def test_the_template_and_what_is_learned(world):
    system = {"role": "system", "content": " Be\r\n\r\n\nbrief. "}
    messages = [system, *turns("2+2?\n", "4.\n\nYes", [{"type": "text", "text": "谢谢。"}], "好。")]
    ids, is_answer = chat.encode(messages, world)
    assert ids == world.encode(
        "System: Be\nbrief.\n\nUser: 2+2?\n\nAssistant: 4.\n\nYes\n\n"
        "User: 谢谢。\n\nAssistant: 好。\n\n"
    )
    assert world.decode(itertools.compress(ids, is_answer)) == " 4.\n\nYes\n\n 好。\n\n"
    assert chat.encode(turns("Hi"), world)[0] == world.encode("User: Hi\n\nAssistant:")


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, "User: Hi\n\nAssistant:"),
        ({"think": "on"}, "User: Hi\n\nAssistant: <think"),
        ({"think": "fake"}, "User: Hi\n\nAssistant: <think></think"),
        ({"think": "short"}, "User: Hi (think a bit)\n\nAssistant: <think"),
        ({"think": "long"}, "User: Hi (think a lot)\n\nAssistant: <think"),
        ({"tools": TOOLS, "must_call": True}, f"{TOOL_LIST}\n\nUser: Hi\n\nAssistant: ```json\n"),
    ],
)
def test_prompts(world, options, text):
    assert chat.prompt(turns("Hi"), world, **options) == world.encode(text)


def test_tools_calls_and_results():
    messages = [
        {"role": "system", "content": "Add."},
        {"role": "user", "content": "1"},
        {"role": "assistant", "content": None, "tool_calls": [CALLED]},
        {"role": "tool", "content": "2", "tool_call_id": "x"},
    ]
    assert BYTES.decode(chat.prompt(messages, BYTES, tools=TOOLS)) == (
        f"{TOOL_LIST}\nAdd.\n\nUser: 1\n\nAssistant: {CALL}\n\n"
        "User: Function output:\n2\n\nAssistant:"
    )


@pytest.mark.parametrize(
    ("options", "answer"),
    [
        ({}, {"content": "(a)"}),
        ({}, {"content": ""}),
        ({"think": "fake"}, {"content": "a"}),
        ({"think": "long"}, {"content": "a", "reasoning_content": "b"}),
        ({"think": "on"}, {"content": "<think>b</think>a"}),
        ({"tools": TOOLS, "must_call": True}, {"tool_calls": [CALLED]}),
        ({"tools": TOOLS, "must_call": True, "think": "fake"}, {"tool_calls": [CALLED]}),
    ],
)
def test_a_prompt_begins_the_next(world, options, answer):
    first = chat.prompt(turns("Hi。"), world, **options)
    messages = [*turns("Hi。"), {"role": "assistant"} | answer, *turns("More")]
    assert chat.prompt(messages, world, **options)[: len(first)] == first


FRAGMENTS = ["\n", "\r", "\r\n", " ", "\u2028", "User:", "Assistant:", "System:", "a"]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(strategies.lists(strategies.sampled_from(FRAGMENTS)).map("".join))
def test_no_text_forges_a_turn(text):
    roles = "system", "user", "assistant", "tool"
    messages = [{"role": role, "content": text, "reasoning_content": text} for role in roles]
    tools = [{"name": text}]
    lines = BYTES.decode(chat.prompt(messages, BYTES, tools=tools, think="long")).splitlines()
    openers = [line for before, line in itertools.pairwise(["", *lines]) if not before.strip()]
    labels = [line.split(":")[0].strip() for line in openers]
    speakers = [label for label in labels if label in ("System", "User", "Assistant")]
    assert speakers == ["System", "User", "Assistant", "User", "Assistant"]


def test_no_text_forges_token_0(tmp_path, world):
    letters = sorted(set("User: a<|endoftext|>b\nAssistant"))
    vocabulary = {piece: index for index, piece in enumerate(["<|endoftext|>", *letters])}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    description = {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": "<|endoftext|>", "special": True} | flags],
        "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    named = tokenizer.load(tmp_path)
    assert 0 in named.encode("a<|endoftext|>b")
    ids = chat.prompt(turns("a<|endoftext|>b"), named)
    assert ids == [vocabulary[letter] for letter in "User: a<|endoftext|>b\n\nAssistant:"]
    assert 0 not in chat.prompt(turns("a\0b"), world)
    with pytest.raises(ValueError, match=r"holds '\\x00'"):
        chat.prompt(turns("a\0b"), BYTES)


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "at least one"),
        ("Hi", "must be a list"),
        (["Hi"], "message 1: it is 'Hi', not an object"),
        ([{"role": "bot", "content": ""}], "its role is 'bot'"),
        (turns("a", None), "message 2: its content is None"),
        (turns([{"type": "image_url"}]), "a part of its content is not text"),
        ([{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}], "not a JSON"),
    ],
)
def test_bad_messages(messages, message):
    with pytest.raises(ValueError, match=message):
        chat.encode(messages, BYTES)


ADD = chat.ToolCall("add", {"a": 1})


@pytest.mark.parametrize(
    ("options", "text", "reply"),
    [
        ({}, " a < b\n\nc\n\n", ("a < b\n\nc", "", ())),
        ({}, " <thinker>", ("<thinker>", "", ())),
        ({}, " <think>\nx </ y\n</think>\n\nz", ("z", "x </ y", ())),
        ({"think": "on"}, ">x</think>z", ("z", "x", ())),
        ({"think": "on"}, ">cut short </th", ("", "cut short </th", ())),
        ({"think": "fake"}, ">\nz", ("z", "", ())),
        ({}, CALL, (CALL, "", ())),
        ({"tools": TOOLS}, f" First:\n{CALL}\n{CALL}\n\n", ("First:", "", (ADD, ADD))),
        ({"tools": TOOLS}, f"<tool_call>{json.dumps(CALLED)}</tool_call>", ("", "", (ADD,))),
        ({"tools": TOOLS, "must_call": True}, CALL.removeprefix("```json\n"), ("", "", (ADD,))),
        ({"tools": TOOLS}, ' {"name":"other"}', ('{"name":"other"}', "", ())),
        ({"tools": TOOLS}, CALL[:20], (CALL[:20], "", ())),
        ({"tools": TOOLS}, "a `b` c`", ("a `b` c`", "", ())),
    ],
)
def test_a_reply_reads_the_same_whole_and_streamed(options, text, reply):
    assert chat.ReplyReader(**options)(text, final=True) == reply
    read = chat.ReplyReader(**options)
    contents, reasonings, calls = zip(*map(read, text), read("", final=True), strict=True)
    assert ("".join(contents), "".join(reasonings), sum(calls, ())) == reply
