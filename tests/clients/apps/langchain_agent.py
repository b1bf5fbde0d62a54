"""A tool loop in LangChain. Usage: langchain_agent.py chat|responses|messages"""

import sys

from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI


def get_weather(city: str) -> str:
    """Today's weather in a city."""
    return f"Rain in {city}"


if sys.argv[1] == "messages":
    model = ChatAnthropic(model="sim", streaming=True)
else:
    model = ChatOpenAI(model="sim", streaming=True, use_responses_api=sys.argv[1] == "responses")
agent = create_agent(model, tools=[get_weather], system_prompt="Be brief. " * 200)
messages = agent.invoke({"messages": [("user", "What is the weather like?")]})["messages"]
messages = agent.invoke({"messages": [*messages, ("user", "Are you sure?")]})["messages"]
usages = [message.usage_metadata for message in messages if message.type == "ai"]
print(messages[-1].text)
print("cached:", sum(usage["input_token_details"].get("cache_read", 0) for usage in usages))
