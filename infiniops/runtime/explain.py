"""Telling a user what a call would run on, and why."""

from collections.abc import Callable
from typing import Any

from .dispatch import forced_backend, survey
from .operator import describe_call


def explain(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Say which backend `operator(*args, **kwargs)` would run on, and why the others would not. Nothing runs."""
    call, forced = describe_call(lambda: operator(*args, **kwargs)), forced_backend()
    accepted, reasons = survey(call)
    chosen = next((name for name, _ in accepted if forced in (None, name)), None)
    lines = [f"{call.operator} on {call.device}: {f'runs on {chosen}' if chosen else 'no backend would run'}"]
    for name, implementation in accepted:
        if name == chosen:
            verdict = "chosen, as it is forced" if forced else "chosen"
        else:
            verdict = f"accepts, but {forced} is forced" if forced else f"accepts, but {chosen} is faster"
        if call.layout not in implementation.layouts:
            verdict += f"; needs a plain copy of the {call.layout!r} weight at each call"
        lines.append(f"  {name}: {verdict}")
    lines += [f"  {name}: {reason}" for name, reason in reasons.items()]
    return "\n".join(lines)
