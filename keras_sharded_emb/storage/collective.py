"""Writes a model's tables from every rank into one dump. Every rank calls these together."""

import contextlib
import json
import os
import socket
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from keras_sharded_emb.distributed import job
from keras_sharded_emb.distributed.meeting import meet, together
from keras_sharded_emb.storage.encoding import total_error
from keras_sharded_emb.storage.errors import DumpError
from keras_sharded_emb.storage.folders import Objection, Replacement
from keras_sharded_emb.storage.manifest import Manifest, Table, new_id
from keras_sharded_emb.storage.parsing import parse_file, parse_piece
from keras_sharded_emb.storage.reader import Dump, TableReader
from keras_sharded_emb.storage.snapshot import Snapshot
from keras_sharded_emb.storage.state import SavedState
from keras_sharded_emb.storage.verification import verify
from keras_sharded_emb.storage.writer import DumpWriter, carry_over, write_manifest

# A section of the manifest ("tables" or "candidates") and a table's name.
Key = tuple[str, str]
SHARE_CURE = "Give every rank the same path, on a file system that all hosts share."


@contextlib.contextmanager
def replace_together(
    path: str | os.PathLike[str], objection: Objection, purpose: str
) -> Iterator[Path]:
    """Gives every rank the same empty folder, which becomes `path` when the block ends.

    The block must fail on all ranks or on none: put local work in `together(purpose)`.
    """
    token = meet(purpose, new_id())[0]
    replacement = None
    try:
        with together(purpose):
            replacement = Replacement(path, objection, token)
            if job.rank() == 0:
                replacement.prepare()
        place = f"{replacement.path} on {socket.gethostname()}"
        views = meet(purpose, [place, replacement.staging.is_dir()])
        for rank, (other, visible) in enumerate(views):
            if not visible:
                raise ValueError(
                    f"The ranks do not share a folder: rank {rank} ({other}) cannot see what "
                    f"rank 0 writes ({views[0][0]}). {SHARE_CURE}"
                )
        yield replacement.staging
        meet(purpose)
        with together(purpose):
            if job.rank() == 0:
                replacement.commit()
    finally:
        if replacement is not None and job.rank() == 0:
            replacement.abandon()


@contextlib.contextmanager
def checking_together(purpose: str) -> Iterator[None]:
    """As `together`, except that damage that any rank finds is a DumpError on all of them."""
    problem = None
    with together(purpose):
        try:
            yield
        except DumpError as error:
            problem = str(error)
    for found in meet(purpose, problem):
        if found:
            raise DumpError(found)


def open_together(path: str | os.PathLike[str], purpose: str) -> Dump:
    """Opens a dump for streaming, and makes sure that all ranks see the same save."""
    dump, absence = None, None
    with checking_together(purpose):
        try:
            dump = Dump(path, streaming=True)
        except FileNotFoundError as error:
            absence = error
    views = meet(purpose, [f"{path} on {socket.gethostname()}", dump and dump.manifest.id])
    for rank, (place, found) in enumerate(views):
        if found != views[0][1]:
            raise ValueError(
                f"The ranks do not share a folder: rank {rank} ({place}) and rank 0 "
                f"({views[0][0]}) do not see the same save. {SHARE_CURE}"
            )
    if dump is None:
        raise FileNotFoundError(str(absence))
    return dump


def write_dump(
    snapshots: Mapping[Key, Snapshot],
    folder: Path,
    purpose: str,
    *,
    previous: str | os.PathLike[str] | None = None,
    state: SavedState | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> Manifest:
    """Writes a dump, which is a checkpoint if it has `state`. All ranks get its manifest."""
    layout = [
        [*key, item.table.input_dim, list(item.table.columns)] for key, item in snapshots.items()
    ]
    offers = meet(purpose, [new_id(), json.dumps([layout, previous is None])])
    for rank, (_, theirs) in enumerate(offers):
        if theirs != offers[0][1]:
            raise ValueError(
                f"Ranks 0 and {rank} gave {purpose} different tables or options. Build the "
                "same model on every rank, and pass the same arguments."
            )
    save_id = offers[0][0]
    source, earlier = _earlier_tables(snapshots, previous, purpose)
    with together(purpose):
        folder.mkdir(exist_ok=True)
        with DumpWriter(folder, save_id, job.rank()) as writer:
            parts = [_write_part(writer, item, earlier.get(key)) for key, item in snapshots.items()]
            own = state.arrays if state and job.rank() == 0 else {}
            files = {name: asdict(writer.write_array(values)) for name, values in own.items()}
    reports = meet(purpose, {"parts": parts, "arrays": files})
    with together(purpose):
        kind = "tables" if state is None else "checkpoint"
        saved = {name: parse_file(file) for name, file in reports[0]["arrays"].items()}
        manifest = Manifest(save_id, kind, {}, {}, saved, dict(metadata or {}))
        if state is not None:
            manifest = replace(manifest, layers=state.layers, owners=state.owners)
        for index, (key, item) in enumerate(snapshots.items()):
            table = _join(
                item.table, [report["parts"][index] for report in reports], earlier.get(key)
            )
            getattr(manifest, key[0])[table.name] = table
        if job.rank() == 0:
            for reader in earlier.values():
                carry_over(reader.table.files(), source, folder)
            write_manifest(folder, manifest)
    return manifest


def _earlier_tables(
    snapshots: Mapping[Key, Snapshot], previous: str | os.PathLike[str] | None, purpose: str
) -> tuple[Path, dict[Key, TableReader]]:
    """The folder and the tables that this save can add to."""
    if previous is None:
        return Path(), {}
    try:
        dump = open_together(previous, purpose)
        readers = {
            (section, name): reader
            for section in ("tables", "candidates")
            for name, reader in getattr(dump, section).items()
            if (section, name) in snapshots and snapshots[section, name].can_extend(reader.table)
        }
        # The new save inherits these files, and the old one is about to go.
        with checking_together(purpose):
            files = [file for reader in readers.values() for file in reader.table.files()]
            verify(dump.folder, dump.manifest, files, share=(job.rank(), job.size()))
    except FileNotFoundError:
        return Path(), {}
    except DumpError as error:
        if job.rank() == 0:
            warnings.warn(f"Saving in full, as the earlier save is damaged: {error}", stacklevel=2)
        return Path(), {}
    return dump.folder, readers


def _write_part(writer: DumpWriter, item: Snapshot, earlier: TableReader | None) -> dict[str, Any]:
    writes = job.rank() == 0 or not item.store.partition.replicated
    pieces = item.write(writer, earlier) if writes else []
    return {"pieces": [asdict(piece) for piece in pieces], "tally": item.encoder.tally()}


def _join(table: Table, parts: list[dict[str, Any]], earlier: TableReader | None) -> Table:
    pieces = [parse_piece(piece, table.columns) for part in parts for piece in part["pieces"]]
    table = replace(table, error=total_error(part["tally"] for part in parts))
    if earlier is None:
        return replace(table, pieces=tuple(sorted(pieces, key=lambda piece: piece.start)))
    increments = earlier.table.increments + ((tuple(pieces),) if pieces else ())
    return replace(table, pieces=earlier.table.pieces, increments=increments)
