import pytest
from runs import EVERY_STEP

import ttn_fast
from ttn_fast.train.trainer import Trainer


@pytest.fixture
def train(work, tmp_path):
    def run(name="model", recipe="paper", overwrite=False, **changes):
        settings = EVERY_STEP | {f"train.{key}": value for key, value in changes.items()}
        return ttn_fast.train_model(
            work / "targets", tmp_path / name, recipe=recipe, settings=settings, device="cpu", overwrite=overwrite
        )

    return run


@pytest.fixture
def before_step(monkeypatch):
    """Call `action(trainer)` once, just before that step."""

    def arrange(number, action):
        real = Trainer.step

        def step(self, *batch, learning_rate):
            if self.network.step == number - 1:
                monkeypatch.setattr(Trainer, "step", real)
                action(self)
            return real(self, *batch, learning_rate=learning_rate)

        monkeypatch.setattr(Trainer, "step", step)

    return arrange
