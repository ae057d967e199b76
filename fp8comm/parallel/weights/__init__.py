"""Keeps another process's copy of a model's weights equal, by sending only what changed."""

from fp8comm.parallel.weights.receiver import WeightReceiver
from fp8comm.parallel.weights.sender import WeightSender
