"""Optional libraries."""

from importlib.util import find_spec


def is_installed(module: str) -> bool:
    """Without importing it, which may take seconds."""
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # its parent package is missing
        return False
