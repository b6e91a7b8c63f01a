"""Optional libraries."""

from importlib.util import find_spec

from ttn_fast.errors import InputError


def is_installed(module: str) -> bool:
    """Without importing it, which may take seconds."""
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # its parent package is missing
        return False


def require(extra: str, what: str, *modules: str) -> None:
    for module in modules:
        if not is_installed(module):
            raise InputError(f'{what} needs {module}. Run `pip install ".[{extra}]"` in the ttn-fast clone.')
