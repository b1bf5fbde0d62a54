"""Text, reasoning, tool calls, stop reasons and failures, as the official SDKs read them."""

import asyncio
import json
import random

import anthropic
import openai
import pytest

from tests.gateway.dialects.support import (
    DIALECTS,
    TRANSLATED,
    completion,
    events,
    fragment,
    replies,
    serve,
    tool_call,
)
from tests.support.rig import LAST_EVENT
from tests.support.scripted import DONE, ENDING, RESET, answers, chunk, event, says, streams

every_dialect = pytest.mark.parametrize("dialect", DIALECTS)
translated = pytest.mark.parametrize("dialect", TRANSLATED)
both_modes = pytest.mark.parametrize("stream", [False, True])

ROLE = chunk({"role": "assistant"})
CALLED = chunk(finish_reason="tool_calls") + DONE


def opens(index, name, arguments="", id=None):
    return chunk({"tool_calls": [tool_call(name, arguments, id or f"call_{index}", index=index)]})


@every_dialect
async def test_a_stream_written_one_byte_at_a_time(rig, dialect):
    whole = ROLE + chunk({"content": "café 雪 🦊"}) + ENDING
    _, _, clients = await serve(rig, streams(*(bytes([byte]) for byte in whole)))
    heard = await clients.hear(dialect, True)
    assert (heard.text, heard.usage[1:]) == ("café 雪 🦊", (800, 20))


@every_dialect
async def test_odd_framing_is_passed_on_as_it_arrives(rig, dialect):
    def odd(plain):
        return b": waiting\r\n\r\n" + plain.replace(b"data: ", b": waiting\ndata:").replace(b"\n", b"\r\n")

    heard_first = asyncio.Event()
    _, gw, _ = await serve(rig, streams(odd(chunk({"content": "Early"})), heard_first, odd(ENDING)))
    async with await rig.open(gw, dialect) as response:
        first = await asyncio.wait_for(response.content.readuntil(b"Early"), 10)
        heard_first.set()
        stream = first + await response.content.read()
    assert "800" in json.dumps(events(dialect, stream)[-2:])
    assert b"waiting" not in stream


@every_dialect
async def test_a_megabyte_of_arguments_on_one_line(rig, dialect):
    arguments = {"text": "é" * 2**19}
    _, _, clients = await serve(rig, streams(ROLE, opens(0, "write", json.dumps(arguments)), CALLED))
    assert (await clients.hear(dialect, True)).calls == [("write", arguments)]


@every_dialect
async def test_interleaved_calls_each_get_their_own_arguments(rig, dialect):
    parts = [fragment(0, '{"city":'), fragment(1, '{"zone":'), fragment(0, '"Oslo"}'), fragment(1, '"UTC"}')]
    _, gw, clients = await serve(rig, streams(ROLE, opens(0, "weather"), opens(1, "time"), *parts, CALLED))
    heard = await clients.hear(dialect, True)
    assert heard.calls == [("weather", {"city": "Oslo"}), ("time", {"zone": "UTC"})]
    assert events(dialect, (await rig.ask(gw, dialect, stream=True)).raw)


@every_dialect
@pytest.mark.parametrize("indexes", [(None, None), (0, 0), (1, 5)], ids=["none", "same", "gaps"])
async def test_calls_are_told_apart_however_the_engine_numbers_them(rig, dialect, indexes):
    steps = []
    for id, index in zip("ab", indexes, strict=True):
        marks = {} if index is None else {"index": index}
        # The role, the id and the name come again with every fragment.
        steps += [
            chunk({"role": "assistant", "tool_calls": [tool_call("f", part, id, **marks)]})
            for part in ('{"x":', f'"{id}"}}')
        ]
    _, _, clients = await serve(rig, streams(*steps, CALLED))
    heard = await clients.hear(dialect, True)
    assert (heard.calls, heard.ids) == ([("f", {"x": "a"}), ("f", {"x": "b"})], ["a", "b"])


@translated
@both_modes
@pytest.mark.parametrize("id", [None, "", "same"])
async def test_calls_without_ids_get_their_own_and_pair_with_their_results(rig, dialect, stream, id):
    backend, _, clients = await serve(
        rig, replies(completion({"tool_calls": [tool_call("list_rooms", "", id)] * 2}, "tool_calls"))
    )
    heard = await clients.hear(dialect, stream)
    assert heard.calls == [("list_rooms", {})] * 2
    assert len(set(filter(None, heard.ids))) == 2

    question = {"role": "user", "content": "Hello"}
    if dialect == "messages":
        results = [{"type": "tool_result", "tool_use_id": each, "content": each} for each in heard.ids]
        history = [
            {"role": "assistant", "content": heard.reply.content},
            {"role": "user", "content": results},
        ]
        await clients.hear(dialect, False, messages=[question, *history])
    else:
        results = [{"type": "function_call_output", "call_id": each, "output": each} for each in heard.ids]
        await clients.hear(dialect, False, input=[question, *heard.reply.output, *results])
    _, assistant, *tools = backend.received[-1].body["messages"]
    assert assistant["tool_calls"] == [tool_call("list_rooms", "{}", each) for each in heard.ids]
    assert tools == [{"role": "tool", "tool_call_id": each, "content": each} for each in heard.ids]


@every_dialect
async def test_text_and_a_whole_call_in_one_delta(rig, dialect):
    delta = {
        "role": "assistant",
        "content": "Checking.",
        "tool_calls": [tool_call("look", '{"room":4}', index=0)],
    }
    _, gw, clients = await serve(rig, streams(chunk(delta), CALLED))
    heard = await clients.hear(dialect, True)
    assert (heard.text, heard.calls) == ("Checking.", [("look", {"room": 4})])
    if dialect == "messages":
        seen = events(dialect, (await rig.ask(gw, dialect, stream=True)).raw)
        assert [each["delta"] for each in seen if each["type"] == "content_block_delta"] == [
            {"type": "text_delta", "text": "Checking."},
            {"type": "input_json_delta", "partial_json": '{"room":4}'},
        ]


@both_modes
async def test_messages_stop_reasons(rig, stream):
    backend, _, clients = await serve(rig)
    text, calls = {"content": "Hi"}, {"tool_calls": [tool_call("f", "{}")]}
    for message, finish, choice, expected in [
        (text, "stop", {}, ("end_turn", None)),
        (calls, "tool_calls", {}, ("tool_use", None)),
        (calls, "stop", {}, ("tool_use", None)),
        (text, "tool_calls", {}, ("end_turn", None)),
        (text, "length", {}, ("max_tokens", None)),
        ({"tool_calls": [tool_call("f", '{"cut": "sh')]}, "length", {}, ("max_tokens", None)),
        (text, "content_filter", {}, ("refusal", None)),
        (text, "stop", {"stop_reason": "END"}, ("stop_sequence", "END")),
        (text, "stop", {"matched_stop": "END"}, ("stop_sequence", "END")),
        (text, "stop", {"stop_reason": 128009}, ("end_turn", None)),
        (text, "stop", {"matched_stop": 2}, ("end_turn", None)),
        (text, "stop", {"matched_stop": "<|im_end|>"}, ("end_turn", None)),
    ]:
        backend.script = replies(completion(message, finish, choice))
        reply = (await clients.hear("messages", stream, stop_sequences=["END"])).reply
        assert (reply.stop_reason, reply.stop_sequence) == expected
    assert backend.received[0].body["stop"] == ["END"]


@both_modes
@pytest.mark.parametrize(("finish", "reason"), [("length", "max_output_tokens"), ("content_filter",) * 2])
async def test_a_response_that_was_cut_short_is_incomplete(rig, stream, finish, reason):
    backend, gw, clients = await serve(rig, replies(completion({"content": "One two"}, finish)))
    heard = await clients.hear("responses", stream, max_output_tokens=16)
    assert (heard.stop, heard.text, heard.usage) == ("incomplete", "One two", (1000, 800, 20))
    assert (heard.reply.incomplete_details.reason, heard.reply.output[0].status) == (reason, "incomplete")
    assert backend.received[0].body["max_tokens"] == 16
    last = events("responses", (await rig.ask(gw, "responses", stream=True)).raw)[-1]
    assert last["type"] == "response.incomplete"


@every_dialect
@both_modes
@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
async def test_reasoning_and_answer_stay_apart(rig, dialect, stream, name):
    _, _, clients = await serve(rig, replies(completion({name: "Count first.", "content": "Nine."})))
    heard = await clients.hear(dialect, stream)
    assert (heard.reasoning, heard.text) == ("Count first.", "Nine.")


@every_dialect
async def test_a_streamed_reply_equals_the_unstreamed_one(rig, dialect):
    backend, gw, clients = await serve(rig)
    rng = random.Random(4)

    def words():
        return "".join(
            rng.choices(["a", " b", "é", "🦊", "\n", '"', "\\", "%s", "data: ", "{"], k=rng.randrange(12))
        )

    for _ in range(25):
        calls = [
            tool_call(f"f{n}", json.dumps({words(): [words(), rng.random(), {}]}), f"id{n}")
            for n in range(rng.randrange(4))
        ]
        message = {"reasoning": words(), "content": words(), "tool_calls": calls}
        backend.script = replies(completion(message, "tool_calls" if calls else "stop"))
        whole, streamed = await clients.hear(dialect, False), await clients.hear(dialect, True)
        assert (streamed, streamed.ids) == (whole, whole.ids)
        assert (whole.text, whole.reasoning) == (message["content"], message["reasoning"])
        assert events(dialect, (await rig.ask(gw, dialect, stream=True)).raw)


ERROR = event({"error": {"message": "CUDA out of memory", "type": "InternalServerError", "code": 500}})


@every_dialect
@pytest.mark.parametrize(
    "end",
    [[], [RESET], [DONE], [ERROR, DONE], [chunk(finish_reason="abort"), DONE], [b'data: {"choi']],
    ids=["closed", "reset", "done", "error", "abort", "cut"],
)
async def test_a_stream_that_dies_is_an_error_to_the_sdk(rig, dialect, end):
    script = streams(ROLE + chunk({"content": "The total is"}), *end)
    backend, gw, clients = await serve(rig, script)
    with pytest.raises((openai.APIError, anthropic.APIError)):
        await clients.hear(dialect, True)
    answer = await rig.ask(gw, dialect, stream=True)
    seen = events(dialect, answer.raw)
    assert b"The total is" in answer.raw
    assert LAST_EVENT[dialect] not in answer.raw
    assert (seen[-1]["response"] if dialect == "responses" else seen[-1])["error"]["message"]
    assert len(backend.received) == 2


async def test_broken_arguments_never_pass_for_a_tools_input(rig):
    broken = completion({"tool_calls": [tool_call("remove", '{"path": "/tmp/a')]}, "tool_calls")
    _, _, clients = await serve(rig, replies(broken))
    assert (await clients.hear("messages", False)).calls == [("remove", {"INVALID_JSON": '{"path": "/tmp/a'})]
    with pytest.raises(anthropic.APIError, match="not valid JSON"):
        await clients.hear("messages", True)


def too_long(prompt, output):
    message = (
        f"The maximum context length is 8192 tokens. However, you requested {prompt + output} tokens "
        f"({prompt} in the messages, {output} in the completion)."
    )
    return answers(400, {"object": "error", "message": message, "type": "BadRequestError", "code": 400})


@every_dialect
@both_modes
async def test_a_prompt_that_does_not_fit_is_refused_in_the_words_clients_act_on(rig, dialect, stream):
    backend, gw, _ = await serve(rig, too_long(9000, 100))
    answer = await rig.ask(gw, dialect, stream=stream)
    if dialect == "responses" and stream:
        last = json.loads(answer.raw.rpartition(b"data: ")[2])
        assert (last["type"], last["response"]["error"]["code"]) == (
            "response.failed",
            "context_length_exceeded",
        )
    elif dialect == "messages":
        error = {"type": "invalid_request_error", "message": "prompt is too long: 9000 tokens > 8192 maximum"}
        assert (answer.status, answer.json["error"]) == (400, error)
    else:
        assert (answer.status, answer.json["error"]["code"]) == (400, "context_length_exceeded")
    assert len(backend.received) == 1


@every_dialect
@both_modes
async def test_an_output_limit_is_lowered_to_fit_except_in_chat(rig, dialect, stream):
    backend, gw, _ = await serve(rig, says())
    backend.then(too_long(7000, 2000))
    limit = {"max_output_tokens" if dialect == "responses" else "max_tokens": 2000}
    answer = await rig.ask(gw, dialect, stream=stream, **limit)
    limits = [each.body["max_tokens"] for each in backend.received]
    assert (answer.status, limits) == ((400, [2000]) if dialect == "chat" else (200, [2000, 1192]))


@every_dialect
async def test_a_later_system_message_that_a_template_refuses_becomes_the_users_in_place(rig, dialect):
    async def strict(http, body):
        late = any(message["role"] == "system" for message in body["messages"][1:])
        refusal = answers(400, {"error": {"message": "System message must be at the beginning."}})
        return await (refusal if late else says())(http, body)

    backend, gw, _ = await serve(rig, strict)
    history = [{"role": role, "content": role} for role in ("user", "system", "user")]
    answer = await rig.ask(gw, dialect, **{"input" if dialect == "responses" else "messages": history})
    assert answer.status == 200
    assert backend.received[-1].body["messages"] == [{**each, "role": "user"} for each in history]
