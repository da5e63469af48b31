"""Trials' checkpoints, under a `storage_path` that is a folder or a URI such as s3://bucket/prefix."""

import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import safetensors.torch
from pyarrow import ArrowException, fs

from snapsde import InputError
from snapsde.optimize.optimizer import State

FAILURES = (OSError, ArrowException)


@dataclass(eq=False)
class Keeper:
    """One trial's. Only its own code reads it, so it has no format number. A failure costs the trial only a `warn`."""

    storage: str
    name: str
    seconds: float
    warn: Callable[[str], None]
    saved_at: float = field(default_factory=time.monotonic)

    @cached_property
    def _place(self) -> tuple[Any, str]:
        system, folder = fs.FileSystem.from_uri(self.storage)
        return system, f"{folder}/{self.name}.safetensors"

    def load(self) -> State | None:
        try:
            system, path = self._place
            if not system.get_file_info(path).is_file:
                return None
            with system.open_input_stream(path) as file:
                return safetensors.torch.load(file.read())
        except (*FAILURES, safetensors.SafetensorError) as error:
            self.warn(f"its checkpoint cannot be read, so it starts afresh: {error}")
            return None

    def due(self) -> bool:
        return time.monotonic() - self.saved_at >= self.seconds

    def save(self, state: State) -> None:
        try:
            self.put(safetensors.torch.save({name: value.cpu().contiguous().clone() for name, value in state.items()}))
        except FAILURES as error:
            self.warn(f"its checkpoint cannot be written: {error}")
        self.saved_at = time.monotonic()

    def put(self, content: bytes) -> None:
        system, path = self._place
        if local := isinstance(system, fs.LocalFileSystem):  # An object store replaces an object whole by itself.
            system.create_dir(path.rpartition("/")[0])
        with system.open_output_stream(f"{path}.draft" if local else path) as file:
            file.write(content)
        if local:
            system.move(f"{path}.draft", path)

    def discard(self) -> None:
        with suppress(*FAILURES):
            self._place[0].delete_file(self._place[1])


def check(storage: str) -> None:
    """Refuses a place that cannot be written. The message leaves it out, because a URI may hold a secret."""
    probe = Keeper(storage, f"probe-{uuid.uuid4().hex}", 0, print)
    try:
        probe.put(b"probe")
    except FAILURES as error:
        raise InputError(f"Cannot write checkpoints to storage_path: {str(error).replace(storage, '...')}") from error
    probe.discard()
