"""A small causal language model that takes records of any length and learns quickly on a CPU."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def delayed(x: Tensor, steps: int) -> Tensor:
    """At every position of `[B, T, F]`, what came `steps` earlier."""
    return F.pad(x, (0, 0, steps, 0))[:, : x.shape[1]]


class Layer(nn.Module):
    """A gated causal convolution over three positions, `gap` apart."""

    def __init__(self, width: int, gap: int) -> None:
        super().__init__()
        self.gap, self.norm = gap, nn.LayerNorm(width)
        self.mix, self.out = nn.Linear(3 * width, 2 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        window = torch.cat([normed, delayed(normed, self.gap), delayed(normed, 2 * self.gap)], dim=-1)
        return x + self.out(F.glu(self.mix(window)))


class LanguageModel(nn.Module):
    def __init__(self, vocabulary: int, width: int = 64) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.layers = nn.Sequential(*(Layer(width, gap) for gap in (1, 2, 4)), nn.LayerNorm(width))
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """The summed loss of predicting each real token from those before it. Padding must be on the right."""
        hidden = self.layers(delayed(self.embed(tokens), 1))
        return F.cross_entropy(self.head(hidden[mask]), tokens[mask], reduction="sum")
