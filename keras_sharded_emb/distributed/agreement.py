"""Collectives between steps: sharing values and errors, and checking that the ranks agree.

Each names its *purpose*, the user's call that it serves, so that ranks which are in different
calls find out at once.
"""

import builtins
import contextlib
import copy
import functools
import hashlib
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from keras_sharded_emb.compat.graphs import eagerly
from keras_sharded_emb.distributed import faults
from keras_sharded_emb.distributed.errors import readable
from keras_sharded_emb.distributed.transport import JobMember

# Anything that `json.dumps` takes. It arrives as `json.loads` gives it, with lists for tuples.
JsonValue = Any
Failure = TypeVar("Failure", bound=BaseException)
AnyAgreement = TypeVar("AnyAgreement", bound="Agreement")
# A longer message goes in parts, since Horovod keeps sizes and offsets in 32-bit integers.
BYTES_PER_MESSAGE = 64 << 20
# An attribute of an exception that every rank raises, or has been told of.
KNOWN_TO_ALL = "_known_to_all_ranks"
# An attribute of an exception that stands for another rank's: the message of that one.
FIRST_MESSAGE = "_message_on_failed_rank"
EXITING = "its exit after an error"


class Disagreement(NamedTuple):
    """The first rank that has a value, and a later rank with a different one."""

    first_rank: int
    first: JsonValue
    rank: int
    other: JsonValue


class _Gathered(NamedTuple):
    """What one exchange brought from each rank.

    Attributes:
        headers: Each rank's `[purpose, value, failure]`. A failure is `[type name, message]`.
        messages: Each rank's bytes for this one.
        sent_bytes: What this rank sent to the others.
    """

    headers: list[JsonValue]
    messages: list[memoryview]
    sent_bytes: int


class Agreement(JobMember):
    """A job's collectives on Python values, which travel as JSON, and on NumPy arrays.

    Attributes:
        sync_count: How many collectives `all_gather_and_send` has run.
        sync_bytes: The bytes that those sent.
    """

    sync_count = 0
    sync_bytes = 0

    @functools.cached_property
    def for_saving_thread(self: AnyAgreement) -> AnyAgreement:
        """A copy of the job for a background save, which may share values but no arrays.

        Its exchanges have a name of their own, so they never pair with the main thread's.
        """
        other = copy.copy(self)
        # Outside a trace all of Horovod's all-to-alls have one name, whichever they are given.
        specs = [tf.TensorSpec([None], dtype) for dtype in (tf.uint8, tf.int32)]

        def send(flat: tf.Tensor, counts: tf.Tensor) -> tuple[tf.Tensor, ...]:
            return self._send(flat, counts, "kse_saving")

        if self.size > 1:
            # A concrete function stays a graph under `tf.config.run_functions_eagerly`.
            traced = tf.function(send, specs, autograph=False)
            vars(other)["_send"] = traced.get_concrete_function()
        return other

    def all_gather_object(self, purpose: str, value: JsonValue = None) -> list[JsonValue]:
        """Returns each rank's value, or raises the error that another rank reports.

        `purpose` names the user's call. Ranks that give different ones raise RuntimeError.
        """
        return _checked_values(self._exchange(purpose, value, None))

    def all_gather_result(self, purpose: str, work: Callable[[], JsonValue]) -> list[JsonValue]:
        """Returns what local `work` gives on each rank. A failure on any is raised on all.

        `purpose` names the user's call. Ranks that give different ones raise RuntimeError.
        """
        with self._sharing_failure(purpose):
            value = work()
        return self.all_gather_object(purpose, value)

    def all_gather_and_send(
        self, purpose: str, work: Callable[[], tuple[JsonValue, list[memoryview]]]
    ) -> tuple[list[JsonValue], list[memoryview]]:
        """Gathers a value from each rank and delivers its messages, in one exchange.

        `work` returns the value, and either a message for each rank or none at all. A failure on
        any rank is raised on all. `purpose` names the user's call, and must be equal on all ranks.

        Returns:
            Each rank's value, and each rank's message for this one.
        """
        with self._sharing_failure(purpose):
            value, messages = work()
        gathered = self._exchange(purpose, value, None, messages)
        if self.size > 1:
            self.sync_count += 1
            self.sync_bytes += gathered.sent_bytes
        return _checked_values(gathered), gathered.messages

    def send_to_each(
        self, purpose: str, value: JsonValue, messages: list[memoryview]
    ) -> tuple[list[JsonValue], list[memoryview]]:
        """Does what `all_gather_and_send` does with its work's result, but counts as no step's."""
        gathered = self._exchange(purpose, value, None, messages)
        return _checked_values(gathered), gathered.messages

    @contextlib.contextmanager
    def fail_on_all_ranks(self, purpose: str) -> Iterator[None]:
        """Raises on every rank if the block, which has no collectives, fails on any.

        `purpose` names the user's call. Ranks that give different ones raise RuntimeError.
        """
        with self._sharing_failure(purpose):
            yield
        self.all_gather_object(purpose)

    @contextlib.contextmanager
    def announcing_failure(self) -> Iterator[None]:
        """Tells the other ranks of an error before it leaves the block, which has collectives.

        If they cannot be told, since they wait inside a step, the job ends with that error.
        Otherwise a `finally` clause with a collective call would hide it until the timeout.
        """
        try:
            yield
        except Exception as error:
            is_unannounced = not (
                KNOWN_TO_ALL in vars(error) or isinstance(error, faults.RankLostError)
            )
            if self.size > 1 and is_unannounced:
                # If the others have left, this error is still the one to report.
                with faults.announcing(_mark_known_to_all(error)), contextlib.suppress(Exception):
                    self._exchange("a failure", None, error)
            raise

    def choose_reporter(self, error: BaseException) -> int:
        """Returns the rank that prints `error`, with which this rank is about to exit.

        That is the first rank on which this same error arose. The call returns once all ranks have
        made it. One that is in any other call hears of the error there, and may then come here.
        """
        is_copy = FIRST_MESSAGE in vars(error)
        message = vars(error).get(FIRST_MESSAGE, str(error))
        while True:
            headers = self._exchange(EXITING, [is_copy, message], error).headers
            purposes, values, _ = zip(*headers, strict=True)
            if set(purposes) == {EXITING}:
                same = [rank for rank in range(self.size) if values[rank][1] == message]
                return min(same, key=lambda rank: values[rank][0])

    def agree(
        self,
        purpose: str,
        value: JsonValue,
        describe_problem: Callable[[Disagreement], str | None],
        error_type: type[Exception] = ValueError,
    ) -> None:
        """Raises `error_type` on every rank unless all give the same value. None is ignored.

        `describe_problem` returns the message for two values that differ, or None to let them pass.
        `purpose` names the user's call, and must be equal on all ranks.
        """
        # The values themselves travel only if their hashes differ.
        digest = None if value is None else hashlib.sha256(json.dumps(value).encode()).hexdigest()
        if len(set(self.all_gather_object(purpose, digest)) - {None}) <= 1:
            return
        values = self.all_gather_object(purpose, value)
        first_rank, *other_ranks = (rank for rank, given in enumerate(values) if given is not None)
        first = values[first_rank]
        for rank in other_ranks:
            if values[rank] == first:
                continue
            problem = describe_problem(Disagreement(first_rank, first, rank, values[rank]))
            if problem:
                raise _mark_known_to_all(error_type(problem))

    def all_gather_array(self, purpose: str, array: np.ndarray) -> list[np.ndarray]:
        """Returns each rank's array. They may differ in their first dimension.

        `purpose` names the user's call. Ranks that give different ones raise RuntimeError.
        """
        lengths = self.all_gather_object(purpose, len(array))
        if self.size == 1 or not sum(lengths):
            return [array] * self.size
        joined = np.empty((sum(lengths), *array.shape[1:]), array.dtype)
        all_bytes = joined.reshape(-1).view(np.uint8)
        own_bytes = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        offset = joined[: sum(lengths[: self.rank])].nbytes
        for start in range(0, len(all_bytes), BYTES_PER_MESSAGE):
            end = start + BYTES_PER_MESSAGE
            part = own_bytes[max(start - offset, 0) : max(end - offset, 0)]
            all_bytes[start:end] = _run_collective(purpose, self.transport.allgather, part)
        return np.split(joined, np.cumsum(lengths)[:-1])

    def broadcast_arrays(self, purpose: str, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """Returns rank 0's arrays. The caller has checked that the shapes and types agree.

        `purpose` names the user's call in the message of a timeout.
        """
        packed = np.concatenate([np.zeros(0, np.uint8), *map(raw_bytes, arrays)])
        if self.size > 1:
            for start in range(0, len(packed), BYTES_PER_MESSAGE):
                part = packed[start : start + BYTES_PER_MESSAGE]
                part[:] = _run_collective(purpose, self.transport.broadcast, part)
        ends = np.cumsum([array.nbytes for array in arrays], dtype=np.int64)
        return [
            packed[end - array.nbytes : end].view(array.dtype).reshape(array.shape)
            for array, end in zip(arrays, ends, strict=True)
        ]

    @contextlib.contextmanager
    def _sharing_failure(self, purpose: str) -> Iterator[None]:
        """Sends the block's error to the other ranks, in place of the exchange that they expect.

        `purpose` names the user's call that the exchange serves.
        """
        try:
            yield
        except Exception as error:
            self._exchange(purpose, None, _mark_known_to_all(error))
            raise

    def _send(
        self, flat: tf.Tensor, counts: tf.Tensor, name: str = "kse_agreement"
    ) -> tuple[tf.Tensor, ...]:
        """Runs the all-to-all under every exchange. `for_saving_thread` replaces it in its copy."""
        return self.transport.alltoall(flat, counts, name)

    def _exchange(
        self,
        purpose: str,
        value: JsonValue,
        error: BaseException | None,
        messages: Sequence[memoryview] = (),
    ) -> _Gathered:
        """Sends every rank this one's purpose, value and error, and that rank's message if any.

        `purpose` names the user's call. It is always the same all-to-all, so that it meets
        whichever call another rank is in.
        """
        failure = None if error is None else _describe(readable(error))
        header = json.dumps([purpose, value, failure]).encode() + b"\n"
        if self.size == 1:
            return _Gathered([json.loads(header)], list(messages), 0)
        if messages:
            outgoing = [header + message for message in messages]
        else:
            outgoing = [header] * self.size
        with _announcing_failed_op(), _eager_collective(purpose):
            arrived = self._send_in_parts(outgoing)
        gathered = _Gathered([], [], sum(map(len, outgoing)) - len(outgoing[self.rank]))
        for data in arrived:
            header_end = data.index(b"\n")
            gathered.headers.append(json.loads(data[:header_end]))
            gathered.messages.append(memoryview(data)[header_end + 1 :])
        return gathered

    def _send_in_parts(self, messages: list[bytes]) -> list[bytes]:
        """Sends each rank its message, and returns each rank's for this one.

        Long messages take several all-to-alls, since Horovod keeps sizes in 32 bits. Each part
        begins with a byte that says whether its sender has more for any rank.
        """
        part_bytes = max(BYTES_PER_MESSAGE // self.size, 1)
        longest = max(map(len, messages))
        arrived: list[list[memoryview]] = [[] for _ in messages]
        end = 0
        is_unfinished = True
        while is_unfinished:
            end += part_bytes
            has_more = bytes([longest > end])
            parts = [memoryview(message)[end - part_bytes : end] for message in messages]
            flat = np.frombuffer(has_more.join([b"", *parts]), np.uint8)
            counts = np.array([1 + len(part) for part in parts], np.int32)
            received, lengths = self._send(tf.constant(flat), tf.constant(counts))
            rest = memoryview(received.numpy())
            is_unfinished = False
            for from_sender, length in zip(arrived, lengths.numpy().tolist(), strict=True):
                is_unfinished |= bool(rest[0])
                from_sender.append(rest[1:length])
                rest = rest[length:]
        return [b"".join(from_sender) for from_sender in arrived]


def _checked_values(gathered: _Gathered) -> list[JsonValue]:
    """Returns each rank's value. Raises if a rank has failed, or is in a different call."""
    purposes, values, failures = zip(*gathered.headers, strict=True)
    for rank, failure in enumerate(failures):
        if failure is not None:
            raise _mark_known_to_all(_as_error(rank, *failure))
    for rank, other in enumerate(purposes):
        if other != purposes[0]:
            message = (
                f"Rank 0 is in {purposes[0]}, but rank {rank} is in {other}. The job cannot "
                f"go on: every rank must call {purposes[0]}, and every rank must call {other}, "
                "in the same order. Do not put them under `if rank() == 0`."
            )
            raise _mark_known_to_all(RuntimeError(message))
    return list(values)


@contextlib.contextmanager
def _eager_collective(purpose: str) -> Iterator[None]:
    """Runs the block at once on the CPU, even inside a trace, and under the job's timeout.

    `purpose` names the user's call in the message of a timeout.
    """
    with faults.waiting(purpose), eagerly(), tf.device("/CPU:0"):
        yield


def raw_bytes(array: np.ndarray) -> np.ndarray:
    """Returns an array's bytes as a vector of uint8, without a copy if it is contiguous."""
    return array.ravel().view(np.uint8)


def _run_collective(
    purpose: str, collective: Callable[..., tf.Tensor], own: np.ndarray
) -> np.ndarray:
    """Returns the result of a collective on this rank's array `own`.

    `purpose` names the user's call in the message of a timeout.
    """
    with _eager_collective(purpose):
        return collective(tf.constant(own)).numpy()


def _announcing_failed_op() -> contextlib.AbstractContextManager[None]:
    """Returns a context that, if an op's error is being handled, ends the job unless left soon.

    A custom loop may come here from `finally`, with the others stuck in the step that failed.
    """
    error = sys.exc_info()[1]
    is_unannounced = isinstance(error, tf.errors.OpError) and KNOWN_TO_ALL not in vars(error)
    # OutOfRangeError is only the end of a dataset.
    if error is None or not is_unannounced or isinstance(error, tf.errors.OutOfRangeError):
        return contextlib.nullcontext()
    return faults.announcing(_mark_known_to_all(error))


def _mark_known_to_all(error: Failure) -> Failure:
    """Marks and returns an error that need not be announced to the other ranks again."""
    vars(error)[KNOWN_TO_ALL] = True
    return error


def _describe(error: BaseException) -> list[str]:
    """Returns the name of the nearest built-in class that the error derives from, and its text."""
    built_in = next(base for base in type(error).__mro__ if base.__module__ == "builtins")
    return [built_in.__name__, str(error)]


def _as_error(rank: int, type_name: str, message: str) -> Exception:
    """Returns another rank's error: of the same built-in type if that takes a plain message."""
    error_type = RuntimeError
    if type_name != "Exception" and not type_name.startswith(("Unicode", "Stop", "ExceptionG")):
        error_type = getattr(builtins, type_name)
    error = error_type(f"On rank {rank}: {message}")
    vars(error)[FIRST_MESSAGE] = message
    return error
