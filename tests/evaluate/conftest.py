import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Never the user's own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "ttn-fast"
