"""What `forking`'s server does once, in place of each process that it starts."""

import torch._dynamo
import torch.distributed.run  # noqa: F401
from numba.core.registry import cpu_target

import ttn_fast.cli
import ttn_fast.index.build
import ttn_fast.train.run  # noqa: F401
from ttn_fast.text.words import lemmatiser

cpu_target.target_context.refresh()  # as Numba does before it loads its first kernel
lemmatiser("en")("words")
