"""`infiniops serve`: the OpenAI-compatible server of `transformers`, on a model with our layers.

The routes, the request queue and the streaming are theirs. `model_manager` hands them our model, `request_checks`
limits what a request may ask, `stop_strings` trims the answers, and `server` puts the parts together.
"""

from importlib.util import find_spec

if missing := [name for name in ("fastapi", "openai", "pydantic", "uvicorn") if find_spec(name) is None]:
    raise ModuleNotFoundError(
        "the server needs the `serve` extra: run `pip install '.[hf,serve]'` in the InfiniOps checkout", name=missing[0]
    )
