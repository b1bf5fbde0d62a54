"""Input items as Chat messages. An item or part type that is not listed here is refused by name."""

import base64
from typing import Any, Literal, get_args

from msgspec import Struct

from gateway.dialects.prompt.message import (
    Function,
    Message,
    Part,
    ToolCall,
    assistant_message,
    content_of,
    image_part,
    system_message,
    text_part,
    tool_messages,
)
from gateway.dialects.prompt.turns import Translation
from gateway.dialects.reading import Json, convert, load
from gateway.dialects.responses.tools import flat_name

SEAL = "warmgate:"  # opens the `encrypted_content` that this gateway writes


class InputText(Struct, tag="input_text"):
    text: str


class OutputText(InputText, tag="output_text"):
    pass


class Text(InputText, tag="text"):
    pass


class Refusal(Struct, tag="refusal"):
    refusal: str


class InputImage(Struct, tag="input_image"):
    image_url: str | None = None
    detail: str | None = None

    def __post_init__(self) -> None:
        if not self.image_url:
            raise ValueError("An image needs image_url: file_id is not supported by this gateway")


Content = str | list[InputText | OutputText | Text | Refusal | InputImage]


class MessageItem(Struct, tag="message"):
    role: Literal["user", "assistant", "system", "developer"]
    content: Content

    def __post_init__(self) -> None:
        parts = self.content if self.role != "user" and isinstance(self.content, list) else ()
        if any(isinstance(part, InputImage) for part in parts):
            raise ValueError("Only a user message can hold an input_image")


class Thought(Struct):
    text: str


class Reasoning(Struct, tag="reasoning"):
    summary: list[Thought] | None = None
    content: list[Thought] | None = None
    encrypted_content: str | None = None

    @property
    def text(self) -> str:
        return "\n".join([part.text for part in self.content or self.summary or ()]) or self._unsealed()

    def _unsealed(self) -> str:
        """Another vendor's is of no use to this model."""
        if not self.encrypted_content or not self.encrypted_content.startswith(SEAL):
            return ""
        try:
            return base64.b64decode(self.encrypted_content.removeprefix(SEAL)).decode()
        except ValueError:
            return ""


class FunctionCall(Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class CustomCall(Struct, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class FunctionOutput(Struct, tag="function_call_output"):
    call_id: str
    output: Content


class CustomOutput(FunctionOutput, tag="custom_tool_call_output"):
    pass


Item = MessageItem | Reasoning | FunctionCall | CustomCall | FunctionOutput | CustomOutput


# Given the union, msgspec would work out its members anew for each item.
_ITEMS = {str(shape.__struct_config__.tag): shape for shape in get_args(Item)}


def read_item(fields: Any, where: str = "") -> Item:
    shape: Any = Item
    if isinstance(fields, dict):
        if fields.get("type") is None:
            fields["type"] = "message"
        shape = _ITEMS.get(str(fields["type"]), Item)
    item: Item = convert(fields, shape, where)
    return item


def translate(raw: Json) -> Translation:
    value = load(raw)
    items: list[Any] = [read_item(each) for each in (value if isinstance(value, list) else [value])]
    first = items[0]
    if isinstance(first, FunctionOutput):
        return Translation(tool_messages([(item.call_id, _parts(item.output)) for item in items]))
    if not isinstance(first, MessageItem) or first.role == "assistant":
        return Translation(_assistant(items))
    parts = _parts(first.content)
    if first.role == "user":
        return Translation([Message("user", content_of(parts))])
    return Translation(system_message([part["text"] for part in parts]))


def _assistant(items: list[MessageItem | Reasoning | FunctionCall | CustomCall]) -> list[Message]:
    """A text ends a message, unless the message has calls: nothing may part those from their results."""
    messages: list[Message] = []
    thoughts: list[str] = []
    parts: list[Part] = []
    calls: list[ToolCall] = []
    for item in items:
        if isinstance(item, (FunctionCall, CustomCall)):
            arguments = item.arguments if isinstance(item, FunctionCall) else {"input": item.input}
            function = Function(flat_name(item.name, item.namespace), arguments)
            calls.append(ToolCall(item.call_id, "function", function))
            continue
        if parts and not calls:
            messages.append(assistant_message(thoughts, parts, []))
            thoughts, parts = [], []
        if isinstance(item, Reasoning):
            thoughts.append(item.text)
        else:
            parts += _parts(item.content)
    if parts or calls or any(thoughts):
        messages.append(assistant_message(thoughts, parts, calls))
    return messages


def _parts(content: Content) -> list[Part]:
    if isinstance(content, str):
        return [text_part(content)]
    return [
        image_part(part.image_url or "", part.detail)
        if isinstance(part, InputImage)
        else text_part(part.refusal if isinstance(part, Refusal) else part.text)
        for part in content
    ]
