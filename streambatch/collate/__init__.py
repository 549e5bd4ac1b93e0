"""Turns a batch's columns into tensors, and passes them from a worker to the training loop."""
