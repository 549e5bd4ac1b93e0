"""Per-record arrays that a rank's workers share instead of copying."""

from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np

from streambatch.core.columns import Array

_WORTH_SHARING = 1 << 20


class SharedArray:
    """A 1-d array that is never changed. Forked workers share it anyway; for spawned ones it moves to shared memory."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self._memory: Any = None

    def __getstate__(self) -> dict[str, Any]:
        if self.array.nbytes < _WORTH_SHARING or get_spawning_popen() is None:
            return {"array": self.array, "_memory": None}
        if self._memory is None:
            import torch

            self._memory = torch.from_numpy(np.array(self.array).view(np.uint8)).share_memory_()
            self.array = self._memory.numpy().view(self.array.dtype)
        return {"array": self.array[:0], "_memory": self._memory}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._memory is not None:
            self.array = self._memory.numpy().view(self.array.dtype)
