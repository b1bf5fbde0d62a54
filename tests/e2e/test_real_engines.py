"""Two replicas of a real engine behind the installed gateway. docs/deployment.md says how to supply them."""

import os
import subprocess
from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from typing import NamedTuple

import anthropic
import pytest

from tests.e2e.speakers import SPEAKERS, Chat, Messages, Responses
from tests.e2e.web import fetch_json, wait_until, wait_until_healthy
from tests.support.processes import Process, free_port

pytestmark = pytest.mark.timeout(1500)  # the first test also waits for both replicas to start

MODEL = "smol"
CONTEXT_TOKENS = 2048
PLACES = ["Lisbon", "Nairobi", "Osaka"]
# By default vLLM reports its use to its makers, and its workers listen on an outside address.
PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


def variable(name):
    return os.environ.get(f"WARMGATE_TEST_{name}") or pytest.skip(f"WARMGATE_TEST_{name} is not set")


def llama_command():
    return [
        *(variable("LLAMA_SERVER"), "--model", variable("LLAMA_MODEL"), "--alias", MODEL),
        *("--chat-template-file", variable("CHAT_TEMPLATE"), "--metrics", "--offline"),
        *("--threads", 1, "--ctx-size", 4 * CONTEXT_TOKENS, "--parallel", 4, "--cache-ram", 256),
    ]


def vllm_command():
    return [
        *(variable("VLLM_PYTHON"), "-m", "vllm.entrypoints.openai.api_server"),
        *("--model", variable("VLLM_MODEL"), "--served-model-name", MODEL),
        *("--chat-template", variable("CHAT_TEMPLATE"), "--enable-prompt-tokens-details"),
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
        *("--max-model-len", CONTEXT_TOKENS, "--kv-cache-memory-bytes", 2**29, "--enforce-eager"),
    ]


class Engine(NamedTuple):
    command: Callable[[], list]
    block_tokens: int
    isolates_salts: bool


ENGINES = {"llama.cpp": Engine(llama_command, 1, False), "vllm": Engine(vllm_command, 128, True)}


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    return ENGINES[request.param]


@pytest.fixture(scope="module")
def backend_flags(engine):
    with ExitStack() as stack:
        flags = []
        for _ in range(2):
            port = free_port()
            command = [*engine.command(), "--host", "127.0.0.1", "--port", port]
            replica = Process(command, port, env=os.environ | PRIVATE)
            # SIGTERM, so that vLLM takes its own children with it.
            stack.callback(replica.start(seconds=600).stop)
            wait_until_healthy(replica.url, seconds=600)
            flags += ["--backend", replica.url]
        yield flags


@pytest.fixture
def gateway(backend_flags, from_wheel):
    with from_wheel.process("serve", *backend_flags) as process:
        wait_until_healthy(process.url)
        yield process


def guide(place):
    """A system prompt of about 350 tokens."""
    stops = " ".join(f"Stop {number} of the tour of {place} is worth an hour." for number in range(25))
    return f"{place} is your city, and you are its guide. {stops}"


def test_conversations_in_every_dialect_stay_warm_and_the_statistics_agree(engine, gateway):
    speakers = [kind(gateway.url, MODEL, guide(place)) for kind, place in zip(SPEAKERS, PLACES, strict=True)]
    rounds = []
    for question in ["Which city is this?", "How long should I stay?", "What should I eat?"]:
        for speaker in speakers:
            speaker.say(question)
        rounds.append([speaker.reply(limit=16) for speaker in speakers])

    for conversation in zip(*rounds, strict=True):
        assert all(reply.text.strip() for reply in conversation)
        for before, reply in pairwise(conversation):
            # The last token can merge with the reply's first.
            assert reply.cached_tokens >= before.prompt_tokens - engine.block_tokens

    replies = [reply for replies in rounds for reply in replies]
    wait_until(lambda: fetch_json(f"{gateway.url}/stats")["total"]["requests"] == len(replies))
    total = fetch_json(f"{gateway.url}/stats")["total"]
    assert total["prompt_tokens"] == sum(reply.prompt_tokens for reply in replies)
    assert total["cached_tokens"] == sum(reply.cached_tokens for reply in replies)


@pytest.mark.parametrize("kind", SPEAKERS)
def test_a_tool_is_called_and_counts_equal_the_engines_prompt_tokens(engine, gateway, kind):
    speaker = kind(gateway.url, MODEL, "You are a helpful AI assistant.", with_tool=True)
    speaker.say("What is the weather in Paris?")
    counted = speaker.count()
    first = speaker.reply(limit=64, must_call=True)
    assert counted == first.prompt_tokens
    # A model this small gets the argument's name right only where the engine enforces the schema.
    assert [(call.name, *call.arguments.values()) for call in first.calls] == [("get_weather", "Paris")]

    speaker.report(first.calls[0], "Sunny")
    counted = speaker.count()
    second = speaker.reply(limit=64)
    assert counted == second.prompt_tokens
    assert second.cached_tokens >= first.prompt_tokens - engine.block_tokens


@pytest.mark.parametrize("kind", [Responses, Messages])
def test_an_output_limit_past_the_context_is_lowered_to_fit(gateway, kind):
    speaker = kind(gateway.url, MODEL, "You are a helpful AI assistant.", with_tool=True)
    speaker.say("What is the weather in Paris?")
    assert speaker.reply(limit=32_000, must_call=True).calls


def test_an_overflow_is_worded_for_the_client_with_the_true_count(gateway):
    speaker = Messages(gateway.url, MODEL, "Be brief.")
    speaker.say("word " * CONTEXT_TOKENS * 2)
    wording = f"prompt is too long: {speaker.count()} tokens > {CONTEXT_TOKENS} maximum"
    with pytest.raises(anthropic.BadRequestError, match=wording):
        speaker.reply(limit=16)


def test_a_cache_salt_keeps_callers_apart(engine, gateway):
    if not engine.isolates_salts:
        pytest.skip("this engine ignores cache_salt")
    speaker = Chat(gateway.url, MODEL, guide("Quito"))
    speaker.say("Hello")
    # More salts than replicas, so that some must meet in one cache.
    bodies = [{**speaker.prompt(), "max_tokens": 1, "cache_salt": salt} for salt in "abcabc"]
    usages = [fetch_json(f"{gateway.url}/v1/chat/completions", body)["usage"] for body in bodies]
    hits = [usage["prompt_tokens_details"]["cached_tokens"] > 0 for usage in usages]
    assert hits == [False] * 3 + [True] * 3


def test_check_tells_how_the_engines_cache(engine, backend_flags, from_wheel):
    done = subprocess.run([from_wheel.executable, "check", *backend_flags], capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("tokens cached") == 2
    assert ("does not isolate" not in done.stdout) == engine.isolates_salts
