"""Fast R-CNN. A box is (left, top, right, bottom) at the pixels' edges, from 0, so its width is right − left."""

from ttn_fast.errors import require

require("detect", "Detection", "torchvision")
