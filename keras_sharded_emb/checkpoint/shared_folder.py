"""Writes a model's tables from every rank into one dump. Every rank calls these together."""

import contextlib
import os
import socket
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import msgspec

from keras_sharded_emb.checkpoint.snapshot import TableSnapshot
from keras_sharded_emb.checkpoint.state import SavedState
from keras_sharded_emb.distributed.agreement import Disagreement
from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.dump.encoding import total_error
from keras_sharded_emb.dump.errors import DumpError
from keras_sharded_emb.dump.folders import Objection, Replacement
from keras_sharded_emb.dump.manifest import File, Manifest, Piece, StoredTable, new_id
from keras_sharded_emb.dump.reader import Dump, TableReader
from keras_sharded_emb.dump.verification import verify
from keras_sharded_emb.dump.writer import DumpWriter, carry_over, write_manifest

# A section of the manifest ("tables" or "candidates") and a table's name.
Key = tuple[str, str]
SHARE_CURE = "Give every rank the same path, on a file system that all hosts share."


@contextlib.contextmanager
def replacing_folder(
    job: Job, path: str | os.PathLike[str], objection: Objection, purpose: str
) -> Iterator[Path]:
    """Gives every rank the same empty folder, which becomes `path` when the block ends.

    The block must fail on all ranks or on none: put local work in `fail_on_all_ranks`.
    """
    token = job.all_gather_object(purpose, new_id())[0]
    replacement = None
    try:
        with job.fail_on_all_ranks(purpose):
            replacement = Replacement(path, objection, token)
            if job.rank == 0:
                replacement.prepare()
        place = f"{replacement.path} on {socket.gethostname()}"
        views = job.all_gather_object(purpose, [place, replacement.staging.is_dir()])
        for rank, (other, visible) in enumerate(views):
            if not visible:
                raise ValueError(
                    f"The ranks do not share a folder: rank {rank} ({other}) cannot see what "
                    f"rank 0 writes ({views[0][0]}). {SHARE_CURE}"
                )
        yield replacement.staging
        job.all_gather_object(purpose)
        with job.fail_on_all_ranks(purpose):
            if job.rank == 0:
                replacement.commit()
    finally:
        if replacement is not None and job.rank == 0:
            replacement.abandon()


@contextlib.contextmanager
def checking_files(job: Job, purpose: str) -> Iterator[None]:
    """As `fail_on_all_ranks`, but damage that any rank finds is a DumpError on all."""
    problem = None
    with job.fail_on_all_ranks(purpose):
        try:
            yield
        except DumpError as error:
            problem = str(error)
    for found in job.all_gather_object(purpose, problem):
        if found:
            raise DumpError(found)


def open_shared(job: Job, path: str | os.PathLike[str], purpose: str) -> Dump:
    """Opens a dump for streaming, and makes sure that all ranks see the same save."""
    dump, absence = None, None
    with checking_files(job, purpose):
        try:
            dump = Dump(path, streaming=True)
        except FileNotFoundError as error:
            absence = error

    def objection(found: Disagreement) -> str | None:
        (first_place, first_id), (place, other_id) = found.first, found.other
        return (
            None
            if first_id == other_id
            else (
                f"The ranks do not share a folder: rank {found.rank} ({place}) and rank 0 "
                f"({first_place}) do not see the same save. {SHARE_CURE}"
            )
        )

    job.agree(purpose, [f"{path} on {socket.gethostname()}", dump and dump.manifest.id], objection)
    if dump is None:
        raise FileNotFoundError(str(absence))
    return dump


def write_dump(
    job: Job,
    snapshots: Mapping[Key, TableSnapshot],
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
    cure = "Build the same model on every rank, and pass the same arguments."
    problem = f"gave {purpose} different tables or options. {cure}"
    job.agree(purpose, [layout, previous is None], lambda x: f"Ranks 0 and {x.rank} {problem}")
    save_id = job.all_gather_object(purpose, new_id())[0]
    source, earlier = _earlier_tables(job, snapshots, previous, purpose)
    with job.fail_on_all_ranks(purpose):
        folder.mkdir(exist_ok=True)
        with DumpWriter(folder, save_id, job.rank) as writer:
            parts = [
                _write_part(job, writer, item, earlier.get(key)) for key, item in snapshots.items()
            ]
            own = state.arrays if state and job.rank == 0 else {}
            files = {name: asdict(writer.write_array(values)) for name, values in own.items()}
    reports = job.all_gather_object(purpose, {"parts": parts, "arrays": files})
    with job.fail_on_all_ranks(purpose):
        kind = "tables" if state is None else "checkpoint"
        saved = msgspec.convert(reports[0]["arrays"], dict[str, File])
        manifest = Manifest(save_id, kind, {}, {}, saved, dict(metadata or {}))
        if state is not None:
            manifest = replace(manifest, layers=state.layers, owners=state.owners)
        for index, (key, item) in enumerate(snapshots.items()):
            table = _join(
                item.table, [report["parts"][index] for report in reports], earlier.get(key)
            )
            getattr(manifest, key[0])[table.name] = table
        if job.rank == 0:
            for reader in earlier.values():
                carry_over(reader.table.files(), source, folder)
            write_manifest(folder, manifest)
    return manifest


def _earlier_tables(
    job: Job,
    snapshots: Mapping[Key, TableSnapshot],
    previous: str | os.PathLike[str] | None,
    purpose: str,
) -> tuple[Path, dict[Key, TableReader]]:
    """The folder and the tables that this save can add to."""
    if previous is None:
        return Path(), {}
    try:
        dump = open_shared(job, previous, purpose)
        readers = {
            (section, name): reader
            for section in ("tables", "candidates")
            for name, reader in getattr(dump, section).items()
            if (section, name) in snapshots and snapshots[section, name].can_extend(reader.table)
        }
        # The new save inherits these files, and the old one is about to go.
        with checking_files(job, purpose):
            files = [file for reader in readers.values() for file in reader.table.files()]
            verify(dump.folder, dump.manifest, files, part=(job.rank, job.size))
    except FileNotFoundError:
        return Path(), {}
    except DumpError as error:
        if job.rank == 0:
            warnings.warn(f"Saving in full, as the earlier save is damaged: {error}", stacklevel=2)
        return Path(), {}
    return dump.folder, readers


def _write_part(
    job: Job, writer: DumpWriter, item: TableSnapshot, earlier: TableReader | None
) -> dict[str, Any]:
    writes = job.rank == 0 or not item.store.partition.replicated
    pieces = item.write(writer, earlier) if writes else []
    return {"pieces": [asdict(piece) for piece in pieces], "tally": item.encoder.tally()}


def _join(
    table: StoredTable, parts: list[dict[str, Any]], earlier: TableReader | None
) -> StoredTable:
    pieces = [msgspec.convert(piece, Piece) for part in parts for piece in part["pieces"]]
    table = replace(table, error=total_error(part["tally"] for part in parts))
    if earlier is None:
        return replace(table, pieces=tuple(sorted(pieces, key=lambda piece: piece.start)))
    increments = earlier.table.increments + ((tuple(pieces),) if pieces else ())
    return replace(table, pieces=earlier.table.pieces, increments=increments)
