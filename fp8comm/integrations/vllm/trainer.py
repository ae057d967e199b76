"""The trainer's side of the vLLM backend."""

import concurrent.futures
import contextlib
import dataclasses
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from vllm.distributed.weight_transfer import base, clients

from fp8comm import runtime, weight_sync
from fp8comm.integrations.vllm import protocol, register
from fp8comm.integrations.vllm.protocol import Greeting, Update
from fp8comm.runtime import MismatchError
from fp8comm.weight_sync import Meeting, Member, Venue, WeightFolder, WeightSender

_EVERYTHING = {"reset_running_requests": True, "reset_connector": True}


@dataclasses.dataclass
class InitInfo(base.TrainerInitInfo):
    """Chooses fp8comm in vLLM's `WeightTransferTrainerFactory.trainer_init`.

    Args:
        sender: Its names are the checkpoint's. None makes one for a `source=ModuleSource(model)`.
        address: "host" or "host:port" on the machine of rank 0, which the workers can reach.
            Nothing is authenticated or encrypted, so it must be on a trusted network.
        folder: In place of `address`, a `WeightFolder` that the workers can read.
        whole_mirror: Each worker holds whole tensors, for a loader that cannot make a dry run.
        timeout: Seconds to wait for the other side. The client has a limit of its own.
        rank: This process's number among the senders, from 0. Only rank 0 uses the client.
    """

    backend: ClassVar[str] = "fp8comm"

    sender: WeightSender | None = None
    address: str | None = None
    folder: WeightFolder | None = None
    whole_mirror: bool = False
    timeout: float = 600.0


class TrainerEngine(base.TrainerWeightTransferEngine):
    """Sends a step to whichever workers the client reaches, and has them reload.

    Attributes:
        sender: The `WeightSender`, which has the counters.
        reload_seconds: How long the workers took to load the last step from their mirrors.
    """

    init_info_cls = InitInfo

    def __init__(self, info: InitInfo, client: Any, source: Any) -> None:
        super().__init__(client=client, is_sender=info.is_sender, rank=info.rank)
        self.sender, self.reload_seconds = _sender(info, source), 0.0
        self._folder, self._senders = info.folder, self.sender._position.senders
        self._venue: Venue | None = None
        self._meeting: Meeting | None = None
        self._has_failed = False
        with self._agreeing() as ranks:
            _check(info)
            if self.is_sender and info.address is not None:
                self._venue = Venue(info.address, info.timeout, hosts=True)
            notes = ranks.share((info.rank, self._venue and self._venue.address)).values()
        if (numbers := sorted(rank for rank, _ in notes)) != list(range(self._senders)):
            raise MismatchError(
                f"rank must number the sender's {self._senders} ranks from 0, but is {numbers}; "
                "stages and replicas without a mesh or DDP need group= in WeightSender"
            )
        address, folder = dict(notes)[0], info.folder and info.folder._url
        tensors = protocol.pack(weight_sync.list_tensors(self.sender))
        self._greeting = Greeting(tensors, info.whole_mirror, info.timeout, folder, address)
        with self._agreeing() as ranks:
            if self.is_sender:  # So that a model which does not fit is refused now.
                self._count_workers()
            elif address is not None:
                self._venue = Venue.already_at(address, info.timeout)
            ranks.share(None)

    @classmethod
    def trainer_init(cls, init_info: InitInfo, *, client: Any, source: Any = None) -> Any:
        return cls(init_info, client, source)

    def send_weights(self, weight_version: str | None = None) -> None:
        """Bring all workers to the model's present weights. All the trainer's ranks call it.

        The engine's weights must be awake. Pause a server or Ray actor around this call, as with
        any backend, which clears what it has cached with the old weights. An `LLM` in this process
        is cleared here. After a failure, call it again: each worker gets what it lacks.

        Args:
            weight_version: What vLLM then reports as its weights' version.
        """
        with self._agreeing() as ranks:
            opened = self._open() if self.is_sender else None
            call, workers, reconnects = next(filter(None, ranks.share(opened).values()))
        self._greeting.call = call
        if self._folder is not None:  # After a failure, workers may be stuck at a damaged file.
            has_failed, self._has_failed = self._has_failed, True
            self._folder.push(self.sender, full=has_failed)
        run = f"{self.sender._position.run:x}"
        update = dataclasses.asdict(
            Update(run, self.sender.step, self._senders, workers, reconnects)
        )
        if self._folder is None:
            self._push(update, Member("sender", self.rank, self._senders, workers), reconnects)
        else:
            self._ask(lambda: self.client.update_weights(update))
            self._has_failed = False
        start = time.perf_counter()
        self._ask(lambda: self._finish(weight_version))
        self.reload_seconds = time.perf_counter() - start

    def shutdown(self) -> None:
        """Hang up. The workers keep their mirrors, and a later `send_weights` connects again."""
        if self._meeting is not None:
            self._meeting.close()
        self._meeting = self._greeting.meeting = None

    def _agreeing(self) -> runtime.Agreeing:
        return runtime.agreeing(self.sender._comms, "send_weights")

    def _ask(self, request: Callable[[], object]) -> None:
        """Make a request on rank 0. If it fails, all ranks raise."""
        with self._agreeing() as ranks:
            if self.is_sender:
                with self._with_workers_cause():
                    request()
            ranks.share(None)

    @contextlib.contextmanager
    def _with_workers_cause(self) -> Iterator[None]:
        """Over HTTP, a worker's error arrives as a bare status."""
        try:
            yield
        except Exception as error:
            key = f"{self._greeting.call}/{protocol.ERROR}"
            if self._venue is None or not self._venue.store.check([key]):
                raise
            cause = self._venue.store.get(key).decode()
            raise RuntimeError(f"a worker of vLLM failed: {cause}") from error

    def _count_workers(self) -> tuple[int, bool]:
        """Begin a call. Returns the number of workers, and whether they need a new meeting."""
        last, self._greeting.call = self._greeting.call, secrets.token_hex(8)
        with self._with_workers_cause():
            self.client.init_weight_transfer_engine(dataclasses.asdict(self._greeting))
        if self._venue is None:
            return 0, False
        store, keys = self._venue.store, (protocol.WORKERS, protocol.CONNECTED, protocol.ERROR)
        self._venue.forget(last)
        for key in keys:
            store.delete_key(f"{last}/{key}")
        workers, connected = (store.add(f"{self._greeting.call}/{key}", 0) for key in keys[:2])
        if not workers:
            raise RuntimeError(
                'no worker answered; give vLLM weight_transfer_config={"backend": "fp8comm"}, '
                "and pass a client whose calls wait for it"
            )
        met = len(self._meeting.receivers) if self._meeting else None
        return workers, not workers == connected == met

    def _open(self) -> tuple[str, int, bool]:
        workers, reconnects = self._count_workers()
        try:
            self.client.start_weight_update()
        except Exception:
            # A failure may have left an update open, and vLLM has no call that cancels one.
            with contextlib.suppress(Exception):
                self.client.update_weights(dataclasses.asdict(Update()))
            self.client.start_weight_update()
        return self._greeting.call, workers, reconnects

    def _finish(self, weight_version: str | None) -> None:
        self.client.finish_weight_update(weight_version)
        if isinstance(self.client, clients.LLMWeightSyncClient):  # It has no pause to do this.
            self.client.llm.reset_encoder_cache()
            if not self.client.llm.reset_prefix_cache(**_EVERYTHING):
                raise RuntimeError(
                    "vLLM has the new weights, but could not clear its prefix cache, which is of "
                    "the old ones; call send_weights again once its requests have finished"
                )

    def _push(self, update: dict[str, Any], member: Member, reconnects: bool) -> None:
        """The workers receive within a request, so rank 0 makes it on a thread while it sends."""
        venue, call = self._venue, self._greeting.call
        assert venue is not None

        def request() -> None:
            try:
                self.client.update_weights(update)
            except BaseException as error:
                venue.call_off(call, error)
                raise

        with concurrent.futures.ThreadPoolExecutor(1) as thread, self._leaving_on_failure():
            answer = thread.submit(request) if self.is_sender else None
            with self._agreeing() as ranks, self._leaving_on_failure():
                venue.attend(call, member)
                if reconnects or self._meeting is None:
                    self.shutdown()
                    self._meeting, self._greeting.meeting = venue.connect(call, member), call
                ranks.share(None)
            with self._agreeing() as ranks, self._leaving_on_failure():
                self.sender.push(self._meeting.receivers, group=self._meeting.group)
                if answer is not None:
                    with self._with_workers_cause():
                        answer.result()
                ranks.share(None)

    @contextlib.contextmanager
    def _leaving_on_failure(self) -> Iterator[None]:
        """Release the workers before waiting for anything else, since that may wait for them."""
        try:
            yield
        except BaseException as error:
            if self._venue is not None:
                self._venue.call_off(self._greeting.call, error)
            self.shutdown()
            raise


def _sender(info: InitInfo, source: Any) -> WeightSender:
    if source is None and isinstance(info.sender, WeightSender):
        return info.sender
    if info.sender is None and type(source) is base.ModuleSource:
        return WeightSender(source._module)
    raise TypeError(
        "pass either InitInfo(fp8comm.WeightSender(model)) or source=ModuleSource(model), but got "
        f"{type(info.sender).__name__} and {type(source).__name__}"
    )


def _check(info: InitInfo) -> None:
    weight_sync.check_timeout(info.timeout)
    if (info.address is None) == (info.folder is None):
        raise ValueError(
            "InitInfo needs either address=, at which the workers reach rank 0, or folder="
        )
    if not isinstance(info.folder, WeightFolder | None):
        raise TypeError(f"folder is a fp8comm.WeightFolder, but got {info.folder!r}")
    if info.folder and info.folder._has_options:
        raise ValueError(
            "the workers would not get the folder's storage_options; give them to both sides by "
            "fsspec's configuration, such as FSSPEC_S3_ENDPOINT_URL"
        )


register()  # vLLM loads plug-ins only where it builds an engine, which a trainer need not do.
