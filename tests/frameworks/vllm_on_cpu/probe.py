"""Methods for vLLM's workers, which compare their models with a fresh load, and plant faults."""

import copy
import itertools
from unittest import mock

import torch
from vllm.config import LoadConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model

from fp8comm.weight_sync import Mirror, WeightReceiver
from tests.frameworks.vllm_on_cpu import sampled_logits

PROMPT = [3, 141, 59, 26, 53, 58]


def bits(x):
    return x.detach().contiguous().view(-1).view(torch.uint8)


class Probe:
    @torch.no_grad()
    def differences(self, folder):
        """The parameters, and "logits" of the last prompt, that a fresh load does not equal."""
        config, of_model = self.vllm_config, copy.copy(self.vllm_config.model_config)
        of_model.model = folder
        layers = mock.patch.object(config.compilation_config, "static_forward_context", {})
        with layers, set_current_vllm_config(config):
            fresh = get_model(vllm_config=config, model_config=of_model, load_config=LoadConfig())
            with set_forward_context(None, config, num_tokens=len(PROMPT)):
                hidden = fresh(torch.tensor(PROMPT), torch.arange(len(PROMPT)))
            logits = fresh.compute_logits(hidden[-1:])
        ours, theirs = dict(self.get_model().named_parameters()), dict(fresh.named_parameters())
        assert ours.keys() == theirs.keys() and all(x.numel() for x in ours.values())
        if logits is not None:
            assert logits.isfinite().all() and logits.std() > 0.1
            ours["logits"], theirs["logits"] = sampled_logits.pop().float(), logits.float()
        return [name for name in ours if not torch.equal(bits(ours[name]), bits(theirs[name]))]

    def mirror_share(self):
        """The mirror's memory, as a share of this worker's parameters in the trainer's dtypes."""
        held = set(self.weight_transfer_engine.mirror._held.values())
        memory = sum(x.untyped_storage().nbytes() for one in held for x in one.shards.values())
        least = min(x.dtype.itemsize for x in held)  # Online FP8 arrives in 16 bits.
        return memory / sum(
            x.numel() * max(x.itemsize, least) for x in self.get_model().parameters()
        )

    def dense_share(self):
        return self.weight_transfer_engine.mirror.receiver.counters.dense_share

    def skip_unknown_scales(self):
        """As the loaders of some models do with any name that they do not know."""
        load = self.get_model().load_weights
        self.get_model().load_weights = lambda weights: load(
            pair for pair in weights if "_scale" not in pair[0]
        )

    def lose_weights(self):
        """As sleep does at level 2, which vLLM ignores on a CPU."""
        for parameter in self.get_model().parameters():
            parameter.data.zero_()

    def refuses(self):
        model = self.get_model()
        try:
            model.compute_logits(torch.zeros(1, model.config.hidden_size, dtype=torch.bfloat16))
        except RuntimeError as error:
            return "part-way between two steps" in str(error)
        return False

    def fail_once(self, phase, rank):
        """Make one worker fail part-way through the next transfer, or the next reload."""
        owner, name = (WeightReceiver, "_apply") if phase == "transfer" else (Mirror, "checkpoint")
        original, calls = getattr(owner, name), itertools.count()

        def count(last):
            if next(calls) == last:
                setattr(owner, name, original)
                raise MemoryError(f"planted in the {phase}")

        def apply(*arguments):
            count(1)
            original(*arguments)

        def checkpoint(mirror):
            for key, tensor in original(mirror):
                if "v_proj.weight" in key:  # The rest of a fused layer has been loaded.
                    count(1)
                yield key, tensor

        if self.rank == rank:
            setattr(owner, name, apply if phase == "transfer" else checkpoint)
