"""Decides which records form which batch, and who reads it. Integers in, integers out: no I/O and no torch.

The rest of the package talks to a `Planner`, and asks a `BatchSize` what a batch may hold. An epoch is planned in
four steps:

1. `blocks`, `mixing` and `buffers` fill the buffers.
2. The kind of batch size, in `sizes/`, cuts each buffer into batches. The result is a `Layout`.
3. `dealer` brings the number of batches to the same for every epoch.
4. `deal` and `shares` give the batches to consumers, and give out what is left when the topology changes.

A state holds only a position, so nothing here may change a plan: not a constant, and not a word in a seed.
"""
