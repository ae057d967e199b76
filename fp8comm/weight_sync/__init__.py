"""Keeps another process's copy of a model's weights equal, by sending only what changed."""

from fp8comm.weight_sync.counters import SyncCounters
from fp8comm.weight_sync.receiver import WeightReceiver
from fp8comm.weight_sync.sender import WeightSender
