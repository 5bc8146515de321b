"""What a request may ask of the server.

`transformers` trusts its clients: it passes `generation_config` on to `generate`, where a setting can name code on the
Hub, and `chat_template_kwargs` to the tokenizer, where one can replace the template. It also drops images without a
word, gives some of OpenAI's fields another meaning, and answers many malformed requests with an internal error.
"""

import inspect
from typing import Annotated, Any, Literal

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from jinja2 import TemplateError
from pydantic import BaseModel, ConfigDict, Field, Json, NonNegativeInt, PositiveInt, ValidationError, field_validator
from transformers import PreTrainedTokenizerBase

from .stop_strings import without_stop_strings

_DEFAULT_NEW_TOKENS = 1024
_MIN_TEMPERATURE = 1e-5
"""A lower one is greedy. It could make the scores infinite, and sampling from those would ruin the CUDA context."""
_TOKENIZER_OPTIONS = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters.keys() - {"documents"}
_TEXT_TYPES = [None, "message", "function_call", "function_call_output", "reasoning"]
_TEXT_TYPES += ["text", "input_text", "output_text", "reasoning_text"]
_PENALTIES = ("frequency_penalty", "presence_penalty")
"""`transformers` applies the first as a repetition penalty, which is another formula, and ignores the second."""

_Probability = Annotated[float, Field(ge=0, le=1)]


class _Sampling(BaseModel):
    """The settings that a request's `generation_config` may hold."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    do_sample: bool | None = None
    max_new_tokens: PositiveInt = _DEFAULT_NEW_TOKENS
    min_new_tokens: NonNegativeInt | None = None
    min_p: _Probability | None = None
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    top_k: NonNegativeInt | None = None


class _Request(BaseModel):
    """The fields that the routes have in common. The server checks that there are no unknown ones."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    frequency_penalty: float | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    max_output_tokens: PositiveInt | None = None
    n: Literal[1] | None = None
    presence_penalty: float | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: str | list[str] | None = None
    stream: bool | None = None
    temperature: float | None = Field(None, ge=0)
    tools: list[dict[str, Any]] | None = None
    top_p: _Probability | None = None
    generation_config: Json[_Sampling] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @field_validator(*_PENALTIES)
    @classmethod
    def _no_penalty(cls, given: float | None) -> float | None:
        if given:
            raise ValueError("this server takes only 0; a request's generation_config may set a repetition_penalty")
        return given

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_variables(cls, given: dict[str, Any] | None) -> dict[str, Any] | None:
        if options := sorted(_TOKENIZER_OPTIONS & (given or {}).keys()):
            raise ValueError(f"it may set the template's variables, but not {', '.join(options)}")
        return given

    @field_validator("messages", "input", mode="before", check_fields=False)
    @classmethod
    def _only_text(cls, given: Any) -> Any:
        for item in given if isinstance(given, list) else ():
            if isinstance(item, dict):
                if item.get("type") not in _TEXT_TYPES:
                    raise ValueError(f"this server takes only text, and got a part of the type {item['type']!r}")
                cls._only_text(item.get("content") or item.get("output"))
        return given


class _Message(BaseModel):
    role: str
    content: str | list[dict[str, Any]] | None = None


class ChatRequest(_Request):
    messages: list[_Message] = Field(min_length=1)


class CompletionRequest(_Request):
    prompt: str = Field(min_length=1)
    suffix: str | None = None

    @field_validator("logit_bias", "suffix")
    @classmethod
    def _only_empty(cls, given: Any) -> Any:
        """`transformers` ignores the biases on this route, and appends the suffix without showing it to the model."""
        if given:
            raise ValueError("this server's /v1/completions does not support it")
        return given


class ResponseRequest(_Request):
    input: str | list[dict[str, Any]] = Field(min_length=1)


class CheckedHandler:
    """Stands before one of the server's handlers, and answers a bad request with the status 400."""

    def __init__(self, handler: Any, schema: type[_Request]) -> None:
        self._handler, self._schema = handler, schema

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        try:
            body = self._checked(body)
            response = await self._handler.handle_request(body, request_id)
            return without_stop_strings(response, body["stop"]) if "stop" in body else response
        except ValidationError as error:
            first = error.errors()[0]
            return _refusal(400, f"{'.'.join(map(str, first['loc']))}: {first['msg']}")
        except HTTPException as error:
            return _refusal(error.status_code, str(error.detail))
        except KeyError as error:
            return _refusal(400, f"a part of the request lacks the field {error}")
        except (TemplateError, ValueError) as error:
            return _refusal(400, str(error))

    def _checked(self, body: dict[str, Any]) -> dict[str, Any]:
        request, body = self._schema.model_validate(body), {key: each for key, each in body.items() if each is not None}
        for name in _PENALTIES:  # Even 0 would replace the repetition penalty of the model or the request.
            body.pop(name, None)
        # Version 5.17 streams a response unless told not to, and reads only the older name of a chat's limit.
        body.setdefault("stream", False)
        if request.max_completion_tokens and "messages" in body:
            body["max_tokens"] = body.pop("max_completion_tokens")
        # Clients send empty ones to mean none. `transformers` refuses those, or stops after the first token.
        stops = list(filter(None, [request.stop] if isinstance(request.stop, str) else request.stop or ()))
        # It also takes only floats as biases, and clients usually send integers.
        for name, value in (("stop", stops), ("logit_bias", request.logit_bias)):
            body.pop(name, None)
            if value:
                body[name] = value
        if request.temperature and request.temperature < _MIN_TEMPERATURE:
            body["temperature"] = request.temperature = 0.0
        if request.temperature or request.generation_config:
            sampling = request.generation_config or _Sampling.model_validate({})
            if request.temperature and sampling.do_sample is None:
                sampling.do_sample = True  # Otherwise a model that is greedy by default would ignore the temperature.
            body["generation_config"] = sampling.model_dump_json(exclude_none=True)
        return body


class RefuseBrowsers:
    """ASGI middleware that refuses any request with an `Origin` header, which browsers add to every POST.

    Leaving out CORS headers is not enough: it does not stop a page whose host name was rebound to this address.
    """

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        from_browser = scope["type"] == "http" and b"origin" in dict(scope["headers"])
        app = _refusal(403, "requests from web pages are not allowed") if from_browser else self._app
        await app(scope, receive, send)


def _refusal(status: int, message: str) -> JSONResponse:
    """An error in OpenAI's format, whose message its clients show."""
    return JSONResponse({"error": {"message": message, "type": "invalid_request_error"}}, status)
