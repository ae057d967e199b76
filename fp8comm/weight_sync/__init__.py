"""Keeps another process's copy of a model's weights equal, by sending only what changed."""

from fp8comm.weight_sync.counters import SyncCounters
from fp8comm.weight_sync.folder import WeightFolder
from fp8comm.weight_sync.meeting import Meeting, Member, Venue, check_timeout, meet
from fp8comm.weight_sync.mirror import Listed, Mirror, from_text, list_tensors, to_text
from fp8comm.weight_sync.receiver import WeightReceiver
from fp8comm.weight_sync.sender import WeightSender
