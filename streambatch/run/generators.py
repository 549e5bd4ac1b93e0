"""The global random generators that a user's code may draw from, and how to seed each with 64 bits."""

import random
from collections.abc import Callable

import numpy as np
import torch

SEEDERS: dict[str, Callable[[int], object]] = {
    "torch": torch.default_generator.manual_seed,
    "random": random.seed,
    "numpy": lambda seed: np.random.seed(divmod(seed, 2**32)),
}
