"""Decides which records form which batch, and who reads it. Integers in, integers out: no I/O and no torch.

The rest of the package talks to a `Planner`, and asks a `BatchSize` what a batch may hold. A round is planned in
five steps:

1. `epochs` or `rounds` chooses its records from the sources' `queues`.
2. `blocks` and `buffers` fill the buffers.
3. The batch size, in `sizes/`, gives a `BufferCutter`, which cuts each buffer into batches.
4. `dealer` brings the number of batches to the same for every epoch.
5. `deal` and `shares` give the batches to consumers, and give out what is left when the topology changes.

A state holds only recipes and a position, so nothing here may change a plan: not a constant, and not a word in a seed.
"""
