"""Brings the planned records into memory ahead of the consumer, from any source.

`load_planner` says what to hold when, `threads` fetch it into a `table_builder`, and `ahead` hands over each `load`.
"""
