"""`jax-rwkv chat` and `jax-rwkv serve`, on a network that says what it is told."""

import concurrent.futures
import dataclasses
import io
import queue
import signal
import sys

import openai
import pytest
from serving.conftest import eventually
from serving.parrot import FAILS, HELLO, THINKS, Parrot

from jax_rwkv import cli, generation, serving, tokenizer
from jax_rwkv._commands import _sampling, common

pytestmark = pytest.mark.usefixtures("quick_compilation")
GREETING = "Héllo, 100% 世界\u2028!"


@pytest.fixture
def submitted(monkeypatch):
    """The text, sampling and request of each call of `Engine.submit`."""
    calls, submit = [], generation.Engine.submit

    def record(engine, prompt, max_tokens, sampling, **options):
        request = submit(engine, prompt, max_tokens, sampling, **options)
        calls.append((bytes(prompt).decode(), sampling, request))
        return request

    monkeypatch.setattr(generation.Engine, "submit", record)
    monkeypatch.setattr(common, "load_model", lambda _: (Parrot(), tokenizer.load("bytes")))
    return calls


@pytest.fixture
def chat(monkeypatch, capsys, submitted):
    def chat(typed, *flags):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        return cli.main(["chat", "--model", "m", *flags]), *capsys.readouterr()

    return chat


def test_a_chat_reads_each_turn_once(chat, submitted):
    typed = f"{HELLO}\r\n\n\udcff\nMore\n/new\n{HELLO}\n/exit\nUnread\n"
    status, output, errors = chat(typed, "--system", "Be kind.", "--top-p", "0.3")
    assert (status, output) == (0, f"\nAssistant: {GREETING}\n" * 3)
    assert "that was not sent" in errors
    first = f"System: Be kind.\n\nUser: {HELLO}\n\nAssistant:"
    texts, samplings, requests = zip(*submitted, strict=True)
    assert texts == (first, f"{first} {GREETING}\n\nUser: More\n\nAssistant:", first)
    assert requests[1].cached_tokens >= len(first)
    assert samplings[0] == dataclasses.replace(generation.PRESETS["chat"], top_p=0.3)


def test_a_thought_is_shown_apart_and_kept(chat, submitted):
    _, output, _ = chat(f"{THINKS}\nSure?\n", "--think", "on")
    assert output == "\nThinking: Let me see.\n\nAssistant: Yes.\n" * 2
    assert submitted[1][2].cached_tokens >= len(submitted[0][0])


def test_ctrl_c_ends_the_reply_and_not_the_chat(chat, submitted, monkeypatch):
    show, shown = common.show, []

    def interrupt_once(text):
        show(text)
        shown.append(text)
        if text == "a" and shown.count("a") == 3:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(common, "show", interrupt_once)
    handler = signal.getsignal(signal.SIGINT)  # A background job starts with it ignored.
    status, output, _ = chat(f"Go\n{HELLO}\n", "--preset", "functions")
    assert (status, output) == (0, f"\nAssistant: aaa\n\nAssistant: {GREETING}\n")
    assert "Assistant: aaa\n\nUser:" in submitted[1][0]
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_reply_that_is_cut_or_fails_says_so(chat):
    status, output, errors = chat(f"Go\n{FAILS}\n", "--max-tokens", "2")
    assert (status, output.split()[:2]) == (1, ["Assistant:", "aa"])
    assert "cut at --max-tokens 2" in errors
    assert "not finite" in errors


def test_sigterm_finishes_what_is_running(submitted, monkeypatch):
    reports, step, may_go_on = queue.Queue(), generation.Engine.step, []

    def held_step(engine):
        eventually(lambda: may_go_on or not submitted or len(submitted[0][2].tokens) < 3)
        return step(engine)

    def is_refused(client):
        try:
            client.models.list()
        except openai.APIConnectionError:
            return True

    def use():
        url = dict(reports.get(timeout=120) for _ in range(3))["Serving"]
        assert url.startswith("http://127.0.0.1:")
        with openai.OpenAI(base_url=url, api_key="key", max_retries=0) as client:
            try:
                with pytest.raises(openai.AuthenticationError):
                    client.with_options(api_key="other").models.list()
                chunks = client.completions.create(model="m", prompt="x", stream=True)
            finally:
                signal.raise_signal(signal.SIGTERM)
            eventually(lambda: is_refused(client))
            may_go_on.append(True)
            return "".join(chunk.choices[0].text for chunk in chunks)

    monkeypatch.setattr(generation.Engine, "step", held_step)
    monkeypatch.setattr(common, "report", lambda *line: reports.put(line))
    monkeypatch.setenv("JAX_RWKV_API_KEY", "key")
    with concurrent.futures.ThreadPoolExecutor() as thread:
        text = thread.submit(use)
        assert cli.main(["serve", "--model", "m", "--port", "0", "--slots", "1"]) == 0
    assert text.result() == "a" * 16
    assert submitted[0][1] == generation.Sampling()


def test_the_flags_follow_the_library():
    args = cli._parser().parse_args(["serve", "--model", "m"])
    limits = args.max_body_bytes, args.max_prompt_tokens, args.max_tokens, args.max_queue
    assert limits == dataclasses.astuple(serving.Limits())
    assert ["plain", *generation.PRESETS] == _sampling.PRESETS
