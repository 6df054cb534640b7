"""Looking through wrappers."""

from typing import Any


def layers(env: Any) -> list[Any]:
    """`env` and what it wraps, from the outside in. It looks past `__getattr__`, which wrappers pass inwards."""
    inside = getattr(env, "__dict__", {})
    inner = next((inside[name] for name in ("env", "venv", "_env") if inside.get(name, env) is not env), None)
    return [env] if inner is None else [env, *layers(inner)]
