"""The network, and the saved MODEL."""

from ttn_fast.storage.artefact import Artefact
from ttn_fast.text.text_model import measure


def metric(model: Artefact) -> str:
    """What a MODEL's `prob` and its texts are compared by. It is known without loading torch."""
    return measure(model)
