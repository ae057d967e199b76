"""Adapters for training frameworks. Only an adapter's own module imports its framework."""
