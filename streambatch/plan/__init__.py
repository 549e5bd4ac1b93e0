"""Decides which records form which batch, and who reads it. Integers in, integers out: no I/O and no torch.

`order` fills buffers, `layout` cuts them into batches, `deal` and `listed` give those to consumers, and `planner`
ties them together. A record is known here by its *place*: its number among the selected records of all sources.
"""
