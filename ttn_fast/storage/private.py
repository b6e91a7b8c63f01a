"""A MODEL gets published, so its files must not say where things lie on this machine, or under whose name."""

from pathlib import PurePath
from typing import Any


def public_name(name: str) -> str:
    """Of a path that is absolute or leads beyond a neighbouring folder, only the end. Any other text stays."""
    path = PurePath(name)
    leads_away = path.is_absolute() or name.startswith("~") or (len(path.parts) > 2 and path.parts[0] == "..")
    return f".../{path.name}" if leads_away else name


def without_paths(value: Any) -> Any:
    """A JSON value with `public_name` for each of its strings."""
    if isinstance(value, dict):
        return {key: without_paths(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(without_paths, value))
    return public_name(value) if isinstance(value, str) else value
