"""Cuts the stop string off an answer, as OpenAI's API does. `transformers` leaves it in the text."""

import json
from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from fastapi.responses import JSONResponse, StreamingResponse

_TEXT_FIELDS = ("reasoning_content", "content", "text")
"""The fields of a message, a delta or a choice that hold generated text, in the order of their generation."""
_DATA, _EVENT_END = "data: ", "\n\n"


def without_stop_strings(response: Any, stops: Sequence[str]) -> Any:
    """Take a response of the chat route or the completions route, streamed or whole."""
    cutter = _Cutter(stops)
    if isinstance(response, StreamingResponse):
        response.body_iterator = _cut_stream(response.body_iterator, cutter)
        return response
    return JSONResponse(cutter.cut(json.loads(response.body)))


async def _cut_stream(parts: Any, cutter: "_Cutter") -> AsyncGenerator[str, None]:
    """Each part holds whole server-sent events. Closing `parts` cancels the generation when the client leaves."""
    async with aclosing(parts):
        async for part in parts:
            yield _EVENT_END.join(map(cutter.cut_event, part.split(_EVENT_END)))


class _Cutter:
    """It holds back the end of the text for as long as that could be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._has_stopped = stops, False
        self._held: dict[str, str] = defaultdict(str)

    def cut_event(self, event: str) -> str:
        try:
            chunk = json.loads(event.removeprefix(_DATA))
        except ValueError:  # Version 5.17 does not escape the message of an error.
            return event
        return _DATA + json.dumps(self.cut(chunk))

    def cut(self, answer: dict[str, Any]) -> dict[str, Any]:
        for choice in answer.get("choices", ()):
            fields, reason = choice.get("message", choice.get("delta", choice)), choice.get("finish_reason")
            for name in _TEXT_FIELDS:
                text = self._release(name, fields.get(name) or "", is_last=bool(reason) or name not in fields)
                if text or fields.get(name):
                    fields[name] = text
            if reason == "length" and self._has_stopped:
                choice["finish_reason"] = "stop"
        return answer

    def _release(self, name: str, new: str, is_last: bool) -> str:
        if self._has_stopped:
            return ""
        text = self._held[name] + new
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self._has_stopped = True
            return text[: min(found)]
        starts = () if is_last else range(max(len(text) - max(map(len, self._stops)), 0), len(text))
        end = next((at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))
        self._held[name] = text[end:]
        return text[:end]
