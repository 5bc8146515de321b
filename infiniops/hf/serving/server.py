"""Builds the server of `transformers` around our model, and runs it."""

import inspect
import logging
import socket
import sys
import warnings
from asyncio import CancelledError
from ipaddress import ip_address
from typing import Any

import torch
import uvicorn
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.response import ResponseHandler
from transformers.cli.serving.server import build_server
from transformers.cli.serving.utils import GenerationState

from ..text_model import TextModel
from .model_manager import start_manager
from .request_checks import ChatRequest, CheckedHandler, CompletionRequest, RefuseBrowsers, ResponseRequest

_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/models", "/health")
"""The other routes are removed, as they load or unload models, or need another kind of model."""
_GRACE_SECONDS = 5
"""How long the requests in progress may go on after the signal to stop."""


def bind(host: str, port: int) -> socket.socket:
    """Take the address before the model loads. Connections are refused until the server listens on it."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
        try:
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(address)
        except OSError:
            bound.close()
            raise
    except OSError as error:
        raise OSError(
            f"cannot listen on {host!r}, port {port}: {error.strerror}; give another --host or --port"
        ) from None
    if not ip_address(address[0]).is_loopback:
        warnings.warn(f"the server has no authentication, so anyone who can reach {host} can use it", stacklevel=2)
    return bound


def run(source: TextModel, device: torch.device, bound: socket.socket) -> None:
    """Load the model, and serve it until a signal arrives."""
    state = GenerationState()
    manager = start_manager(source, device, state)

    async def stop_if_dead() -> None:
        server.should_exit |= getattr(manager, "is_dead", False)

    try:
        app = _build_app(manager, state)
        server = uvicorn.Server(
            uvicorn.Config(
                app, timeout_graceful_shutdown=_GRACE_SECONDS, callback_notify=stop_if_dead, timeout_notify=1
            )
        )
        logging.getLogger("uvicorn.error").addFilter(_is_not_cancellation)
        bound.listen()
        host, port = bound.getsockname()[:2]
        print(f"Serving {source.name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1", file=sys.stderr)
        server.run([bound])
    finally:
        manager.shutdown()
    if getattr(manager, "is_dead", False):
        raise RuntimeError("the model's process has died, so the server stopped")


def _is_not_cancellation(record: logging.LogRecord) -> bool:
    """Stopping cancels the requests that outlast the grace period, which is no fault that needs a traceback."""
    return not (record.exc_info and isinstance(record.exc_info[1], CancelledError))


def _build_app(manager: Any, state: Any) -> Any:
    parts = {
        "model_manager": manager,
        "generation_state": state,
        "chat_handler": CheckedHandler(ChatCompletionHandler(manager, state), ChatRequest),
        "completion_handler": CheckedHandler(CompletionHandler(manager, state), CompletionRequest),
        "response_handler": CheckedHandler(ResponseHandler(manager, state), ResponseRequest),
        "enable_cors": False,
    }
    # Versions differ in their parameters. The handlers that we leave out belong to routes that are removed.
    app = build_server(**{name: parts.get(name) for name in inspect.signature(build_server).parameters})
    app.router.routes[:] = [route for route in app.routes if route.path in _ROUTES]
    app.add_middleware(RefuseBrowsers)
    return app
