import pytest

import ttn_fast
from ttn_fast.index import readers


@pytest.fixture
def embed(work, tmp_path):
    def run(inputs, out="index", **options):
        return ttn_fast.build_index(work / "model", inputs, tmp_path / out, **{"batch_size": 4} | options)

    return run


@pytest.fixture
def decoded(monkeypatch):
    """The files that embedding opens, by name."""
    names, pack = [], readers.pack_picture
    monkeypatch.setattr(readers, "pack_picture", lambda file: names.append(getattr(file, "name", "")) or pack(file))
    return names
