"""Refusals, limits, clients that leave, and the server's end."""

import contextlib
import http.client
import json
import signal

import openai
import pytest

from jax_rwkv.generation import Engine, Sampling
from jax_rwkv.serving import Limits, Server, _routes, _worker
from serving.conftest import KEY, eventually, metrics, running, small_engine
from serving.parrot import FAILS, HELLO, Parrot

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # As the client calls completions.

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "f"}}
ENDLESS = {"prompt": "x", "max_tokens": 10**7}


def send(served, path, body=None, **headers):
    connection = http.client.HTTPConnection(served.server.url.removeprefix("http://"), timeout=120)
    content = json.dumps(body) if isinstance(body, dict) else body
    headers = {"Authorization": f"Bearer {KEY}"} | headers
    connection.request("GET" if body is None else "POST", path, content, headers)
    return contextlib.closing(connection)


def fetch(served, path, body=None, **headers):
    with send(served, path, body, **headers) as connection:
        response = connection.getresponse()
        return response.status, json.load(response)


def is_idle(served):
    now = metrics(served)
    return not served.engine.busy and now["requests_total"] == now["request_seconds_count"]


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (TEXT, b"", 400, "not JSON"),
        (TEXT, b'{"prompt": "\xff"}', 400, "not JSON"),
        (TEXT, b"[]", 400, "JSON object"),
        pytest.param(TEXT, b"[" * 15_000, 400, "nested too deeply", id="nested"),
        (TEXT, b'{"prompt": "\\ud800"}', 400, "not text"),
        (TEXT, b'{"prompt": "x", "\\ud800": 1}', 400, "does not support"),
        (TEXT, b'{"prompt": "x", "temperature": NaN}', 400, "temperature"),
        (TEXT, {}, 400, "`prompt`: Field required"),
        *((TEXT, {"prompt": bad}, 400, "`prompt` must") for bad in (5, [], [[]], [1.5], [True])),
        (TEXT, {"prompt": [[1], [256]]}, 400, "0..255"),
        (TEXT, {"prompt": [2**70]}, 400, "0..255"),
        (TEXT, {"prompt": "x" * 1001}, 400, "1,001 tokens"),
        (TEXT, {"prompt": "x" * 20_000}, 413, "20,000 bytes"),
        (TEXT, {"prompt": ["x"] * 65, "n": 2}, 400, "128 choices"),
        *(
            (TEXT, {"prompt": "x"} | bad, 400, words)
            for bad, words in [
                ({"max_tokens": -1}, "max_tokens"),
                ({"max_tokens": "5"}, "max_tokens"),
                ({"max_tokens": 10**7 + 1}, "10,000,000 tokens"),
                ({"n": 0}, "`n`"),
                ({"n": 4}, "3 choices"),
                ({"top_p": 2}, "top_p"),
                ({"top_k": -2}, "top_k"),
                ({"temperature": 10**400}, "temperature"),
                ({"stop": [""]}, "stop"),
                ({"stop": ["x"] * 17}, "stop"),
                ({"logprobs": 21}, "logprobs"),
                ({"logprobs": 0, "echo": True}, "`echo` with `logprobs`"),
                ({"logit_bias": {"5": 1}}, "logit_bias"),
                ({"logit_bias": {"256": -100}}, "0..255"),
                ({"best_of": 2}, "`best_of` other than 1"),
                ({"suffix": "y"}, "suffix"),
                ({"mirostat": 2}, "mirostat"),
            ]
        ),
        *(
            (CHAT, {"messages": HI, "max_tokens": 1} | bad, 400, words)
            for bad, words in [
                ({"messages": []}, "at least one"),
                ({"messages": ["Hi"]}, "messages.0"),
                ({"messages": [{"role": "User: x", "content": ""}]}, "role"),
                ({"messages": [{"role": "user", "content": [{"image_url": {}}]}]}, "not text"),
                ({"messages": HI * 100}, "1,010 tokens"),
                ({"max_completion_tokens": 2}, "differ"),
                ({"top_logprobs": 1}, "needs `logprobs`"),
                ({"response_format": {"type": "json_object"}}, "response_format"),
                ({"tools": [TOOL, TOOL]}, "name of its own"),
                ({"tools": [TOOL | {"function": {"name": "f", "strict": True}}]}, "strict"),
                ({"tool_choice": "required"}, "tool_choice"),
                ({"tool_choice": TOOL}, "tool_choice"),
            ]
        ),
        (CHAT, {"messages": HI, "model": "gpt"}, 404, "only 'org/tiny'"),
        ("/v1/models/gpt", None, 404, "only 'org/tiny'"),
        ("/v1/embeddings", {}, 404, "POST /v1/embeddings"),
        (TEXT, None, 405, "GET /v1/completions"),
    ],
)
def test_a_bad_request_is_refused_by_name(parrot, path, body, status, words):
    got, answer = fetch(parrot, path, body)
    assert (got, set(answer["error"])) == (status, {"message", "type", "param", "code"})
    assert words in answer["error"]["message"]
    eventually(lambda: not parrot.engine.busy)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_from_a_file_saved_on_windows(parrot, encoding):
    body = '{\r\n"prompt": "é", "echo": true, "max_tokens": 1}\r\n'.encode(encoding)
    assert fetch(parrot, TEXT, body)[1]["choices"][0]["text"] == "éa"


def test_a_body_is_limited_in_size_and_time_before_it_is_whole(parrot, monkeypatch):
    assert fetch(parrot, TEXT, b"{", **{"Content-Length": "1000000000"})[0] == 413
    assert fetch(parrot, TEXT, iter([b" " * 7000] * 3))[0] == 413  # In chunks, of no stated length.
    monkeypatch.setattr(_routes, "PATIENCE_SECONDS", 0.05)
    assert fetch(parrot, TEXT, b"{", **{"Content-Length": "2"})[0] == 408


def test_all_but_health_needs_the_key(parrot):
    for path, body in [(TEXT, {}), (CHAT, {}), ("/v1/models", None), ("/metrics", None)]:
        for given in ("", "Bearer", "Bearer sésame", f"Basic {KEY}", f"Bearer {KEY}x"):
            status, answer = fetch(parrot, path, body, Authorization=given)
            assert (status, answer["error"]["code"]) == (401, "invalid_api_key")
    assert fetch(parrot, "/v1/models", Authorization=f"bearer {KEY}")[0] == 200
    assert fetch(parrot, "/health", Authorization="") == (200, {"status": "ok"})


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_clients_that_leave_free_it(parrot, stream):
    eventually(lambda: is_idle(parrot))
    before = metrics(parrot)
    with contextlib.ExitStack() as clients:
        for _ in range(3):
            clients.enter_context(send(parrot, TEXT, ENDLESS | {"stream": stream}))
        eventually(lambda: (parrot.engine.running, parrot.engine.waiting) == (2, 1))
        assert [metrics(parrot)[name] for name in ("slots", "running", "waiting")] == [2, 2, 1]
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            parrot.client.completions.create(model="org/tiny", prompt="x")
    eventually(lambda: is_idle(parrot))
    between = metrics(parrot)
    assert fetch(parrot, TEXT, {"prompt": "xy", "n": 3})[1]["usage"]["completion_tokens"] == 48
    eventually(lambda: is_idle(parrot))
    after = metrics(parrot)
    for name, change in {"choices_total:cancelled": 3, "errors_total:429": 1}.items():
        assert after[name] - before.get(name, 0) == change
    for name, change in {"choices_total:length": 3, "prompt_tokens_total": 6}.items():
        assert after[name] - between.get(name, 0) == change
    assert after["generated_tokens_total"] - between["generated_tokens_total"] >= 48


def test_streams_take_turns_when_chunks_are_scarce_and_lose_nothing(parrot, monkeypatch):
    monkeypatch.setattr(_worker, "CHUNKS_PER_SECOND", 1e-9)  # Which leaves one a step.
    eventually(lambda: is_idle(parrot))
    with parrot.client.completions.create(model="org/tiny", stream=True, **ENDLESS) as other:
        next(other)
        chunks = parrot.client.completions.create(
            model="org/tiny", prompt="x", max_tokens=100, stream=True
        )
        texts = [chunk.choices[0].text for chunk in chunks]
    assert "".join(texts) == "a" * 100
    assert len(texts) <= 53


def test_a_request_that_fails_ends_alone(parrot):
    eventually(lambda: is_idle(parrot))
    with parrot.client.completions.create(model="org/tiny", stream=True, **ENDLESS) as other:
        with pytest.raises(openai.InternalServerError, match="not finite"):
            parrot.client.completions.create(model="org/tiny", prompt=FAILS)
        with pytest.raises(openai.APIError, match="not finite"):
            list(parrot.client.completions.create(model="org/tiny", prompt=FAILS, stream=True))
        assert set(next(other).choices[0].text) == {"a"}
        assert parrot.engine.running == 1


@pytest.fixture(scope="module")
def engine(quick_compilation):
    return small_engine(Parrot(), 2)


def test_a_servers_settings_fill_in_what_a_request_leaves_out(engine):
    options = {"sampling": Sampling(banned_tokens=range(1, 255)), "limits": Limits(new_tokens=3)}
    with running(engine, think="on", **options) as served:
        body = {"messages": HI, "logit_bias": {"0": -100}}
        assert fetch(served, CHAT, body)[1]["choices"][0]["message"] == {
            "role": "assistant",
            "content": "",
            "reasoning_content": "\ufffd" * 3,
        }
    assert served.ended.result() is None


def test_a_second_ctrl_c_hangs_up_without_a_traceback(engine, caplog):
    with running(engine, limits=Limits(new_tokens=10**7)) as served, send(served, TEXT, ENDLESS):
        eventually(lambda: engine.running)
        for _ in range(2):
            served.server._uvicorn.handle_exit(signal.SIGINT, None)
        served.ended.result(60)
    assert not engine.busy
    assert not [record for record in caplog.records if record.exc_info]


def test_an_engine_that_raises_ends_its_requests_and_the_server(engine, monkeypatch):
    def step():
        raise MemoryError("no room")

    monkeypatch.setattr(engine, "step", step)
    with running(engine) as served:
        assert fetch(served, TEXT, {"prompt": HELLO})[0] == 503
        with pytest.raises(MemoryError, match="no room"):
            served.ended.result(60)


def test_a_server_that_cannot_start_says_why(parrot, engine):
    port = int(parrot.server.url.rpartition(":")[2])
    with pytest.raises(OSError, match=f"Cannot listen on 127.0.0.1, port {port}: .* in use"):
        Server(engine, "m", port=port)
    with pytest.raises(ValueError, match="API key"):
        Server(engine, "m", port=0, api_key="")
    with pytest.raises(ValueError, match="needs a tokenizer"):
        Server(Engine(Parrot(), slots=2), "m", port=0)
    with pytest.raises(ValueError, match="queue must be an integer from 0"):
        Limits(queue=-1)
