"""The workers' side of the vLLM backend."""

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any

from vllm.config import set_current_vllm_config
from vllm.distributed import get_world_group
from vllm.distributed.weight_transfer import base
from vllm.logger import init_logger

from fp8comm import _text, runtime
from fp8comm.integrations.vllm import filling, loading, protocol
from fp8comm.integrations.vllm.protocol import Greeting, Update
from fp8comm.runtime import MismatchError
from fp8comm.weight_sync import Meeting, Member, Mirror, Venue, WeightFolder, WeightReceiver

logger = init_logger("vllm.fp8comm")


class WorkerEngine(base.WeightTransferEngine):
    """Receives steps into a mirror on the host, and reloads the whole model from it.

    Kernels reorder and quantize what they load, so changes cannot be applied to the model itself.
    An engine's workers agree on each outcome: all go on, or all raise.
    """

    init_info_cls, update_info_cls = Greeting, Update
    supports_draft_weight_update = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.mirror: Mirror | None = None
        self._greeting = Greeting("", False, 0.0)
        self._venue: Venue | None = None
        self._meeting: Meeting | None = None
        self._met_in: str | None = None
        self._place = 0
        """This worker's number in the present call."""
        self._refusal = loading.Refusal(self.model)

    def init_transfer_engine(self, init_info: Greeting) -> None:
        last, address = self._greeting, init_info.address
        if init_info.meeting is None or init_info.meeting != self._met_in:
            self._leave()
            self._venue = None  # A trainer that has restarted may have the same address.
        if self._venue is None and address is not None:
            self._venue = Venue.already_at(address, init_info.timeout)
        if (init_info.tensors, init_info.whole_mirror) != (last.tensors, last.whole_mirror):
            with self._telling_trainer(init_info.call):
                self.mirror = self._new_mirror(init_info)
        self._greeting = init_info
        if self._venue is not None:
            self._place = self._venue.store.add(f"{init_info.call}/{protocol.WORKERS}", 1) - 1
            self._venue.store.add(
                f"{init_info.call}/{protocol.CONNECTED}", int(bool(self._meeting))
            )

    def start_weight_update(self) -> None:
        """Leaves the model alone, so that a transfer that fails does too."""

    def receive_weights(self, update_info: Update) -> None:
        if update_info.run is None:
            raise RuntimeError("the trainer has cancelled an update that was left open")
        with self._agreeing() as ranks, self._telling_trainer(self._greeting.call):
            receiver = self._mirror().receiver
            if self._greeting.folder is None:
                self._pull(receiver, update_info)
            else:
                self._read(receiver, update_info, self._greeting.folder)
            ranks.share(None)

    def finish_weight_update(self) -> None:
        with self._agreeing() as ranks:
            mirror = self._mirror()
            held = set(ranks.share((mirror.receiver._progress.run, mirror.receiver.step)).values())
        if len(held) > 1 or not mirror.receiver.is_complete:
            raise MismatchError("the workers hold no whole step to load; call send_weights again")
        start = time.perf_counter()
        try:
            with self._agreeing() as ranks, self._telling_trainer(self._greeting.call):
                weights, had_dry_run = mirror.checkpoint(), not self._greeting.whole_mirror
                loading.reload(self.model, self.model_config, self.device, weights, had_dry_run)
                ranks.share(None)
        except BaseException as error:
            self._refusal.begin(error)
            raise
        self._refusal.end()
        logger.info("Loaded step %d in %.2f s", mirror.receiver.step, time.perf_counter() - start)

    def shutdown(self) -> None:
        self._leave()
        self.mirror, self._venue, self._greeting = None, None, Greeting("", False, 0.0)

    def _mirror(self) -> Mirror:
        if self.mirror is None:
            raise RuntimeError("no trainer has greeted this worker; call its send_weights")
        return self.mirror

    def _new_mirror(self, greeting: Greeting) -> Mirror:
        tensors, config = protocol.unpack(greeting.tensors), self.model_config
        heads = (x.names[0] for x in tensors if all(n.endswith(filling.HEAD) for n in x.names))
        if filling.has_tied_head(self.model, config) and (head := next(heads, None)):
            raise ValueError(
                f"the trainer has {head} apart from its embeddings, but vLLM ties them; serve with "
                "tie_word_embeddings=False, or if they are equal drop the head with rename="
            )
        dry_run = functools.partial(loading.dry_run, self.model, config)
        with set_current_vllm_config(self.vllm_config):
            mirror = Mirror(tensors, None if greeting.whole_mirror else dry_run)
        if scales := mirror.unread_scales():
            raise ValueError(
                f"vLLM's loader takes FP8 codes for weights, and ignores their {scales[0]}; serve "
                "a quantized checkpoint, and send what that keeps unquantized as 'exact', by "
                "weight_overrides="
            )
        if self.parallel_config.enable_eplb:  # It moves experts, so any may be needed next time.
            mirror = Mirror(tensors, None)
        logger.info("The mirror takes %s of host memory", _text.size(mirror.nbytes))
        return mirror

    def _pull(self, receiver: WeightReceiver, update: Update) -> None:
        venue, call = self._venue, self._greeting.call
        assert venue is not None
        member = Member("receiver", self._place, update.senders, update.workers)
        venue.attend(call, member)
        if update.reconnects or self._meeting is None:
            self._leave()
            self._meeting, self._met_in = venue.connect(call, member), call
        receiver.pull(self._meeting.senders, group=self._meeting.group)

    def _read(self, receiver: WeightReceiver, update: Update, url: str) -> None:
        folder, timeout = WeightFolder(url), self._greeting.timeout
        wanted, deadline = (int(update.run or "", 16), update.step), time.monotonic() + timeout
        while (receiver._progress.run, receiver.step) != wanted:
            left = deadline - time.monotonic()
            if left < 0 or not folder.pull(receiver, timeout=left):
                raise TimeoutError(
                    f"step {update.step} did not appear in {url} within {timeout:g} s; the trainer "
                    "and the workers need the same folder, on shared storage, and no other trainer "
                    "may write to it"
                )

    def _leave(self) -> None:
        if self._meeting is not None:
            self._meeting.close()
        self._meeting = self._met_in = None

    def _agreeing(self) -> runtime.Agreeing:
        world = get_world_group()
        comms = [runtime.communicator(world.cpu_group)] if world.world_size > 1 else []
        return runtime.agreeing(comms, "the weight update")

    @contextlib.contextmanager
    def _telling_trainer(self, call: str) -> Iterator[None]:
        """On a failure, say why, and release the trainer if it waits for this worker."""
        try:
            yield
        except BaseException as error:
            if self._venue is not None:
                cause = f"{type(error).__name__}: {error!s:.2000}"
                with contextlib.suppress(RuntimeError):  # The trainer may be gone.
                    self._venue.store.compare_set(f"{call}/{protocol.ERROR}", "", cause)
                self._venue.call_off(call, RuntimeError(f"a worker of vLLM failed: {cause}"))
            self._leave()
            raise
