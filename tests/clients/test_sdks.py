"""Agent frameworks, in each dialect that they speak."""

import shutil
from pathlib import Path

import pytest

from tests.clients.bench import DONE, KEY, Script

APPS = Path(__file__).parent / "apps"
CITIES = ["Oslo", "Lima", "東京"]
DIALECTS = {
    "agents_sdk.py": ["chat", "responses"],
    "langchain_agent.py": ["chat", "responses", "messages"],
    "vercel.mjs": ["chat", "responses", "messages"],
}


@pytest.mark.parametrize(("app", "dialect"), [(app, name) for app in DIALECTS for name in DIALECTS[app]])
async def test_a_framework_finishes_a_tool_loop_and_sees_its_cached_tokens(bench, app, dialect):
    # Node.js looks for packages beside the script.
    (bench.project / "node_modules").symlink_to(bench.installed / "node_modules")
    shutil.copy(APPS / app, bench.project)
    runtime = bench.installed / "venv/bin/python" if app.endswith(".py") else "node"
    script = Script("get_weather", [{"city": city} for city in CITIES])
    async with bench.gateway(script) as url:
        output = await bench.run(
            *(runtime, app, dialect),
            OPENAI_BASE_URL=f"{url}/v1",
            OPENAI_API_KEY=KEY,
            ANTHROPIC_BASE_URL=url,
            ANTHROPIC_API_KEY=KEY,
        )
    assert DONE in output
    assert all(f"Rain in {city}" in script.tool_results() for city in CITIES)
    assert len(script.turns) == len(CITIES) + 2  # then the answer, and one to a further question
    script.assert_kept_warm()
    assert f"cached: {sum(job.cached_tokens for _, job in script.turns)}\n" in output
