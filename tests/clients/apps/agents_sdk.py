"""A tool loop in the OpenAI Agents SDK. Usage: agents_sdk.py chat|responses"""

import sys

from agents import Agent, Runner, function_tool, set_default_openai_api, set_tracing_disabled


@function_tool
def get_weather(city: str) -> str:
    """Today's weather in a city."""
    return f"Rain in {city}"


set_tracing_disabled(True)
if sys.argv[1] == "chat":
    set_default_openai_api("chat_completions")
agent = Agent(name="forecaster", model="sim", instructions="Be brief. " * 200, tools=[get_weather])
first = Runner.run_sync(agent, "What is the weather like?")
second = Runner.run_sync(agent, [*first.to_input_list(), {"role": "user", "content": "Are you sure?"}])
print(second.final_output)
print("cached:", sum(run.context_wrapper.usage.input_tokens_details.cached_tokens for run in (first, second)))
