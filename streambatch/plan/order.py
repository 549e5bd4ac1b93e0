"""Old forms, until their users have switched."""
# mypy: ignore-errors

from streambatch.plan.blocks import SourceBlocks


class Runs(SourceBlocks):
    @classmethod
    def of(cls, first, counts, sizes, chains, alone, buffer, may_wait):
        runs = cls(counts, counts, sizes, chains)
        runs.first, runs.alone = first, alone.astype(bool)
        return runs

    def room(self):
        return self.sizes

    def large(self):
        return self.alone
