"""Old forms, until their users have switched."""
# mypy: ignore-errors

from streambatch.plan.settings import LengthField, Settings, buckets_of
from streambatch.plan.sizes import BatchSize, TokenBudget, batch_size_of

Size, plain_size, plain_buckets, Measure, Rules = BatchSize, batch_size_of, buckets_of, LengthField, Settings
LengthField.field = property(lambda self: self.name)
Settings.measures = property(lambda self: self.length_fields)
Settings.cost = lambda self, field, lengths: (
    self.size.cost(self, field, lengths) if isinstance(self.size, TokenBudget) else self.padded(field, lengths)
)
