import json
import os
import re
import signal
import socket
import subprocess

import pytest

from tests.e2e.installation import run
from tests.e2e.web import fetch, fetch_json, wait_until
from tests.support.processes import WARMGATE, free_port, warmgate


def test_the_demo_compares_diagnoses_and_exits(from_wheel):
    output = run(from_wheel.executable, "demo", "--once", cwd=from_wheel.folder)
    round_robin, warm = map(int, re.search(r"Cache hit rate +(\d+)% +(\d+)%", output).groups())
    assert warm > round_robin + 10
    assert re.search(r"first token, mean +[\d,]+ ms +[\d,]+ ms", output)
    assert "system prompt" in output
    assert "curl" not in output


def test_the_demo_keeps_serving_and_its_request_can_be_pasted():
    with warmgate("demo") as demo:
        wait_until(lambda: "Ctrl-C" in demo.output, seconds=90)
        assert f"{demo.url}/\n" in demo.output
        assert "<html" in fetch(demo.url)

        def requests():
            return fetch_json(f"{demo.url}/stats")["total"]["requests"]

        compared = int(re.search(r"same (\d+) chat requests", demo.output)[1])
        wait_until(lambda: requests() > compared)

        [command] = re.findall(r"^curl .*\\\n.*", demo.output, re.MULTILINE)
        usages = [
            json.loads(run("sh", "-c", command, env={"PATH": os.environ["PATH"]}))["usage"] for _ in range(2)
        ]
        assert [usage["prompt_tokens_details"]["cached_tokens"] > 0 for usage in usages] == [False, True]


def test_ctrl_c_in_mid_comparison_ends_the_demo_quietly():
    with warmgate("demo") as demo:
        wait_until(lambda: fetch_json(f"{demo.url}/stats")["total"]["requests"])
        assert demo.stop(signal.SIGINT) == 0
        assert demo.output.rstrip().endswith("of its own.")


@pytest.mark.parametrize("command", ["demo", "engine"])
def test_a_busy_port_is_one_line_of_error(command):
    with socket.create_server(("127.0.0.1", port := free_port())):
        done = subprocess.run([*WARMGATE, command, "--port", str(port)], capture_output=True, text=True)
    assert done.returncode == 2
    [line] = done.stderr.splitlines()
    assert line.startswith(f"warmgate: cannot listen on 127.0.0.1:{port}")
