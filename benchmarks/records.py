"""A benchmark's result is printed, and added under its name to a record in JSON."""

import json
from pathlib import Path
from typing import Any


def add_to_record(file: Path | None, name: str, result: Any) -> None:
    print(json.dumps(result, indent=1))
    if file:
        record = json.loads(file.read_text()) if file.exists() else {}
        file.write_text(json.dumps(dict(sorted((record | {name: result}).items())), indent=1) + "\n")
