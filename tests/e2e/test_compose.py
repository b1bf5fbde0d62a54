"""compose.yaml, without a container engine: its commands run as local processes."""

import json
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest
import yaml

from tests.e2e.installation import CHECKOUT, run
from tests.e2e.web import cached_tokens, fetch, fetch_json, wait_until
from tests.support.processes import WARMGATE, Process, free_port

SERVICES = yaml.safe_load((CHECKOUT / "compose.yaml").read_text())["services"]
[SCRAPE] = yaml.safe_load((CHECKOUT / "deploy/prometheus/prometheus.yml").read_text())["scrape_configs"]


class LocalCluster:
    """Moves each service that has a command to a loopback port, and its mounts to a scratch folder."""

    def __init__(self, scratch):
        self.scratch = scratch
        self.commands = {name: each["command"] for name, each in SERVICES.items() if "command" in each}
        self.ports = {name: free_port() for name in self.commands}

    def relocate(self, text):
        for name, port in self.ports.items():
            text = text.replace(f"{name}:{self._inner_port(name)}", f"127.0.0.1:{port}")
        return text

    def process(self, name):
        service, port = SERVICES[name], self.ports[name]
        moves = {"0.0.0.0": "127.0.0.1", self._inner_port(name): port}
        for volume in service.get("volumes", []):
            source, target, *_ = volume.split(":")
            moves[target] = copy = self.scratch / f"{name}-{len(moves)}"
            if source.startswith("."):
                copy.write_text(self.relocate((CHECKOUT / source).read_text()))
            else:
                copy.mkdir()
        command = [moves.get(word, word) for word in self.commands[name]]
        if "build" in service:
            return Process([*WARMGATE, *command], port)
        return Process([*command, "--bind", "127.0.0.1"], port)

    def passes_healthcheck(self, name):
        _, _, *arguments = SERVICES[name]["healthcheck"]["test"]
        moved = [word.replace(f":{self._inner_port(name)}", f":{self.ports[name]}") for word in arguments]
        return subprocess.run([sys.executable, *moved], capture_output=True).returncode == 0

    def _inner_port(self, name):
        return self.commands[name][self.commands[name].index("--port") + 1]


def test_the_services_own_commands_make_a_cluster_that_serves_a_cache_hit(tmp_path):
    cluster = LocalCluster(tmp_path)
    with ExitStack() as stack:
        started = {name: stack.enter_context(cluster.process(name)) for name in cluster.commands}
        gateways = [started["gateway-1"], started["gateway-2"]]
        first, second = (gateway.url for gateway in gateways)
        # Healthy means one engine is up, but only gateways that see the same engines agree on a home.
        wait_until(lambda: all(gateway.output.count("backend up") >= 3 for gateway in gateways))
        assert cluster.passes_healthcheck("gateway-1")

        admin_key = SCRAPE["authorization"]["credentials"]
        assert cached_tokens(first, "word" * 1000, "local-key") == 0
        wait_until(lambda: fetch_json(f"{second}/stats", key=admin_key)["total"]["requests"] == 1)
        assert cached_tokens(second, "word" * 1000, "local-key") == 992, [each.output for each in gateways]
        wait_until(lambda: fetch_json(f"{first}/stats", key=admin_key)["total"]["cached_tokens"] == 992)
        targets = [cluster.relocate(each) for group in SCRAPE["static_configs"] for each in group["targets"]]
        assert [f"http://{target}" for target in targets] == [first, second]
        assert "warmgate_requests_total" in fetch(f"{first}/metrics", key=admin_key)
        assert list(tmp_path.glob("redis-*/appendonlydir/*.aof"))


def test_ports_are_published_on_loopback_and_mounted_files_exist():
    for service in SERVICES.values():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))
        sources = [volume.split(":")[0] for volume in service.get("volumes", [])]
        assert all((CHECKOUT / source).exists() for source in sources if source.startswith("."))


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="docker-compose is not on PATH")
def test_compose_accepts_the_file():
    config = json.loads(run("docker-compose", "config", "--format", "json", cwd=CHECKOUT))
    assert config["services"].keys() == SERVICES.keys()
