"""Glue for training frameworks. Each module imports its framework, so nothing is imported here."""
