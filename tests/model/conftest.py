import shutil

import pytest
from backbones import HEAD, saved

import ttn_fast


@pytest.fixture(scope="session")
def pretrained(source, tmp_path_factory):
    """A finished `ttn run` on a frozen backbone, whose folder is gone since."""
    backbone, out = tmp_path_factory.mktemp("backbone"), tmp_path_factory.mktemp("pretrained")
    saved("dinov2", backbone)
    ttn_fast.run(source, out, settings=HEAD | {"model.backbone": str(backbone), "train.steps": 150}, device="cpu")
    shutil.rmtree(backbone)
    return out
