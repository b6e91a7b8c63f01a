import logging

import ttn_fast
from ttn_fast.utils import log


def test_a_host_program_can_route_the_messages(source, tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.setattr(log, "_SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(logging.getLogger("ttn_fast"), "handlers", [caplog.handler])
    for _ in range(2):
        ttn_fast.ingest(source, tmp_path)
    assert any(message.startswith("ingest") and message.endswith(" left") for message in caplog.messages)  # progress
    assert caplog.messages[-1] == f"{tmp_path} is up to date."
    assert capsys.readouterr() == ("", "")
