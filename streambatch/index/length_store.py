"""The old home of `narrowed`."""

from streambatch.index.columns import narrowed as narrowed
