"""One conversation, as each dialect's clients would write it."""

import json
from dataclasses import dataclass, field


@dataclass
class Exchange:
    question: str | None  # None goes on from the results before it
    answer: str
    reasoning: str = ""
    calls: list = field(default_factory=list)  # of (name, arguments, result)


@dataclass
class Conversation:
    system: str
    tools: list  # of (name, description, schema)
    history: list
    question: str
    images: list = field(default_factory=list)  # base64 PNGs, after the question

    def body(self, dialect):
        body = {"model": "m", **getattr(self, f"_{dialect}")()}
        return {name: value for name, value in body.items() if value not in ("", [])}

    def _turns(self, assistant):
        turns = []
        for at, exchange in enumerate(self.history):
            if exchange.question is not None:
                turns.append({"role": "user", "content": exchange.question})
            turns += assistant(exchange, [(f"call_{at}_{n}", *call) for n, call in enumerate(exchange.calls)])
        return turns

    def _last(self, text_type, image):
        parts = [{"type": text_type, "text": self.question}, *map(image, self.images)]
        return {"role": "user", "content": parts if self.images else self.question}

    def _chat(self):
        def assistant(exchange, calls):
            message = {"role": "assistant", "content": exchange.answer or (None if calls else "")}
            if exchange.reasoning:
                message["reasoning_content"] = exchange.reasoning
            if calls:
                message["tool_calls"] = [
                    {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
                    for id, name, given, _ in calls
                ]
            return [message, *({"role": "tool", "tool_call_id": id, "content": out} for id, *_, out in calls)]

        def image(data):
            return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}

        system = [{"role": "system", "content": self.system}] if self.system else []
        tools = [
            {"type": "function", "function": {"name": name, "description": about, "parameters": schema}}
            for name, about, schema in self.tools
        ]
        return {"messages": [*system, *self._turns(assistant), self._last("text", image)], "tools": tools}

    def _messages(self):
        def assistant(exchange, calls):
            if not (calls or exchange.reasoning):
                return [{"role": "assistant", "content": exchange.answer}]
            thinking = {"type": "thinking", "thinking": exchange.reasoning, "signature": "s"}
            blocks = [thinking] * bool(exchange.reasoning)
            blocks += [{"type": "text", "text": exchange.answer}] * bool(exchange.answer)
            blocks += [{"type": "tool_use", "id": id, "name": n, "input": given} for id, n, given, _ in calls]
            results = [{"type": "tool_result", "tool_use_id": id, "content": out} for id, *_, out in calls]
            return [
                {"role": "assistant", "content": blocks},
                *[{"role": "user", "content": results}] * bool(calls),
            ]

        def image(data):
            return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}

        tools = [
            {"name": name, "description": about, "input_schema": schema} for name, about, schema in self.tools
        ]
        turns = [*self._turns(assistant), self._last("text", image)]
        return {"max_tokens": 200, "system": self.system, "messages": turns, "tools": tools}

    def _responses(self):
        def assistant(exchange, calls):
            summary = [{"type": "summary_text", "text": exchange.reasoning}]
            items = [{"type": "reasoning", "id": "rs_1", "summary": summary}] * bool(exchange.reasoning)
            items += [{"role": "assistant", "content": exchange.answer}] * bool(exchange.answer or not calls)
            items += [
                {"type": "function_call", "call_id": id, "name": name, "arguments": json.dumps(given)}
                for id, name, given, _ in calls
            ]
            return items + [
                {"type": "function_call_output", "call_id": id, "output": out} for id, *_, out in calls
            ]

        def image(data):
            return {"type": "input_image", "image_url": f"data:image/png;base64,{data}", "detail": "auto"}

        tools = [
            {"type": "function", "name": name, "description": about, "parameters": schema, "strict": False}
            for name, about, schema in self.tools
        ]
        turns = [*self._turns(assistant), self._last("input_text", image)]
        return {"instructions": self.system, "input": turns, "tools": tools}
