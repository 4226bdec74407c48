"""Work out the loss at one setting. It stands for a training run."""

import os
from pathlib import Path

setting = int(os.environ["BOBBIN_ITEM"])
Path("out/loss").write_text(str((setting - 42) ** 2))
