"""Rewrites tables in one pass: other shards, another dtype, another format, no increments."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from keras_sharded_emb.format.conversion import hps, sok, vectors
from keras_sharded_emb.format.conversion.foreign import Chunks
from keras_sharded_emb.format.conversion.sources import (
    LAG_NOTE,
    SourceTable,
    TableFolder,
    open_source,
)
from keras_sharded_emb.format.dump.arrays import indices_by_value
from keras_sharded_emb.format.dump.encoding import Encoder, combined_error
from keras_sharded_emb.format.dump.files import allow_open_files
from keras_sharded_emb.format.dump.manifest import ROWS, Manifest, StoredColumn, StoredTable, new_id
from keras_sharded_emb.format.dump.reader import Dump
from keras_sharded_emb.format.dump.verification import Progress, StartProgress, no_progress, verify
from keras_sharded_emb.format.dump.writer import DumpWriter, PieceStream, write_manifest
from keras_sharded_emb.format.locations import Location
from keras_sharded_emb.format.specs.layout import ROW_DTYPE
from keras_sharded_emb.format.specs.partition import Partition
from keras_sharded_emb.format.specs.plan import format_bytes
from keras_sharded_emb.format.specs.string_keys import STRING_KEY_COLUMN
from keras_sharded_emb.format.storage.choice import storage_at
from keras_sharded_emb.format.storage.validators import dump_validator
from keras_sharded_emb.text import quoted

# Yields the rows of one of the tables that are being converted.
ReadChunks = Callable[[SourceTable], Chunks]


@dataclass(frozen=True)
class Options:
    """What a conversion changes. Whatever is left out stays as in the source.

    Attributes:
        to: The format to write.
        tables: The names of the tables to keep, by default all.
        renames: The new names of tables, by their old ones.
        dtype: The type to store rows in.
        rows_only: Whether to leave out optimizer state, counts and ages.
        dynamic: Whether to turn fixed tables into dynamic ones.
        shards: The number of pieces for each table of a dump.
        partition: How a fixed table's ids are dealt to those pieces.
        model: The model's name in an HPS configuration.
        ids_per_sample: The most ids that an example looks up in a table, for that configuration.
    """

    to: Literal["dump", "sok", "hps", "parquet", "npy"] = "dump"
    tables: Sequence[str] = ()
    renames: Mapping[str, str] = field(default_factory=dict)
    dtype: str | None = None
    rows_only: bool = False
    dynamic: bool = False
    shards: int | None = None
    partition: Literal["mod", "div"] | None = None
    model: str = "model"
    ids_per_sample: int = 1

    @property
    def drops_state(self) -> bool:
        """Whether the result has only rows, by request or because its format holds no more."""
        return self.rows_only or self.to not in ("dump", "sok")


def convert(
    source: TableFolder,
    destination: Location,
    options: Options,
    progress: StartProgress = no_progress,
) -> TableFolder:
    """Writes the source's tables to `destination` atomically, changed as `options` says.

    Args:
        progress: Given the bytes of work, returns a function to call as they are done.

    Returns:
        A description of what was written, with notes for the user.
    """
    keeps_everything = not (options.drops_state or options.tables or options.dtype)
    kind = "checkpoint" if source.format == "checkpoint" and keeps_everything else "tables"
    if source.dump and kind == "checkpoint" and options.to == "dump":
        # Rows that lag stay as they are stored, so that training goes on with the same bits.
        stored = {name: SourceTable.of(table) for name, table in source.dump.stored_tables.items()}
        source = replace(source, tables=stored)
    chosen = _choose_tables(source, options)
    inputs = {name: _apply_options(table, name, options) for name, table in chosen.items()}
    notes = [note for note in source.notes if note != LAG_NOTE]
    if options.to == "sok":
        notes += sok.check_tables([source_table.table for source_table in inputs.values()])
    if options.to in ("sok", "hps"):
        _check_for_nvidia(inputs, options.to.upper())
    _check_destination(source, destination, options)
    validator = dump_validator(kind) if options.to == "dump" else None
    original = storage_at(source.root or source.path)
    replacement = storage_at(destination).stage(validator, source=original)
    with replacement as staging:
        _check_room(inputs, staging)
        advance = _verify_and_start_progress(source, inputs, progress)

        def chunks(source_table: SourceTable) -> Chunks:
            """Yields a table's rows in chunks, and reports the progress."""
            for ids, values in source_table.chunks(list(source_table.table.columns), staging):
                yield ids, values
                advance(len(ids) * source_table.table.row_bytes)
            # A bucket's checksums are checked while reading, so the last ones are still open.
            if source.dump:
                source.dump.finish_reading()

        if options.to == "dump":
            _write_dump(staging, kind, source, inputs, chunks, options)
        elif options.to == "sok":
            for source_table in inputs.values():
                sok.write_table(staging, source_table.table, chunks(source_table))
        elif options.to in vectors.SUFFIXES:
            written, file_notes = _write_vectors(staging, inputs, chunks, options.to)
            return TableFolder(destination, options.to, written, None, notes + file_notes)
        else:
            _write_hps(staging, replacement.path, inputs, chunks, options)
        return replace(open_source(staging), path=destination, notes=notes)


def _check_for_nvidia(inputs: dict[str, SourceTable], format_name: str) -> None:
    """Raises ValueError for a table with string keys or no rows, which SOK and HPS cannot hold."""
    for name, source_table in inputs.items():
        if source_table.table.has_string_keys:
            raise ValueError(
                f"Table {quoted(name)} has string keys, and {format_name} files hold only "
                "integers. Use --to parquet or --to npy, or choose the others with --table."
            )
        if not source_table.num_rows:
            raise ValueError(
                f"Table {quoted(name)} is empty, which {format_name} files cannot be. Choose the "
                "others with --table."
            )


def _choose_tables(source: TableFolder, options: Options) -> dict[str, SourceTable]:
    """Returns the tables to convert, by their new names.

    Raises ValueError if the options name a table that the source lacks, or give two the same name.
    """
    for name in (*options.tables, *options.renames):
        if name not in source.tables:
            known = ", ".join(map(quoted, source.tables))
            raise ValueError(f"{source.path} has no table {quoted(name)}. It has {known}.")
    chosen: dict[str, SourceTable] = {}
    for name in dict.fromkeys(options.tables or source.tables):
        new_name = options.renames.get(name, name)
        if new_name in chosen:
            raise ValueError(f"Two tables would be named {quoted(new_name)}.")
        chosen[new_name] = source.tables[name]
    return chosen


def _apply_options(source_table: SourceTable, name: str, options: Options) -> SourceTable:
    """Returns a table with its new name, and the kind and columns that it is to be written with."""
    # `held` is a table less its never-written rows. Only a fixed table in a dump can lack those.
    if source_table.held and options.to == "dump" and not options.dynamic:
        source_table = source_table.held
    table = replace(source_table.table, name=name)
    if options.dynamic:
        table = replace(table, input_dim=None, initial=None)
    if options.drops_state:
        columns = {column: table.columns[column] for column in table.vector_columns}
        table = replace(table, columns=columns, optimizer=None, state={})
    return replace(source_table, table=table)


def _check_destination(source: TableFolder, destination: Location, options: Options) -> None:
    """Raises ValueError if the destination is inside the source, or is it and would lose data."""
    if source.dump and source.dump.folder.resolve() in destination.resolve().parents:
        raise ValueError(
            f"{destination} is inside the dump, where it would block the next save. Choose a "
            "folder beside it."
        )
    lossy = options.tables or options.rows_only or options.dtype
    if lossy and source.dump and source.dump.folder.resolve() == destination.resolve():
        raise ValueError(
            f"Converting {destination} in place would lose part of it. Choose a new folder."
        )


def _check_room(inputs: dict[str, SourceTable], folder: Path) -> None:
    """Raises ValueError if a sparse table, written out in full, would not fit in `folder`.

    Such a table's files have only the rows that were ever written (`held`), and so can be tiny.
    """
    free = shutil.disk_usage(folder).free
    for name, source_table in inputs.items():
        size = source_table.num_rows * source_table.table.row_bytes
        if source_table.held and size > free:
            raise ValueError(
                f"Table {quoted(name)} has {source_table.held.num_rows:,} written rows, but the "
                f"result would hold all {source_table.num_rows:,}. That is {format_bytes(size)}, "
                f"and the disk has {format_bytes(free)} free. Keep it a fixed table in a dump, or "
                "leave it out with --table."
            )


def _verify_and_start_progress(
    source: TableFolder, inputs: dict[str, SourceTable], progress: StartProgress
) -> Progress:
    """Checks the needed files of a source dump, and returns the conversion's progress function.

    The check comes first, since new checksums would make damaged rows look sound.
    """
    work = sum(
        source_table.num_rows * source_table.table.row_bytes for source_table in inputs.values()
    )
    if source.dump is None:
        return progress(work)
    manifest = source.dump.manifest
    unused = {file.name for table in manifest.tables.values() for file in table.files()}
    unused -= {file.name for source_table in inputs.values() for file in source_table.table.files()}
    files = [file for file in manifest.files() if file.name not in unused]
    advance = progress(work + sum(file.data_bytes for file in files))
    verify(source.dump.folder, manifest, files, progress=advance)
    return advance


def _write_hps(
    folder: Path,
    destination: Location,
    inputs: dict[str, SourceTable],
    chunks: ReadChunks,
    options: Options,
) -> None:
    """Writes HPS's tables into `folder`, with a configuration that finds them at `destination`."""
    tables = [source_table.table for source_table in inputs.values()]
    for name, folder_name in hps.folder_names(tables).items():
        hps.write_table(folder / folder_name, inputs[name].table, chunks(inputs[name]))
    hps.write_configuration(folder, destination, tables, options.model, options.ids_per_sample)


def _write_vectors(
    folder: Path, inputs: dict[str, SourceTable], chunks: ReadChunks, to: str
) -> tuple[dict[str, SourceTable], list[str]]:
    """Writes each table's keys and rows as "parquet" or "npy" files, and an index of those.

    Returns:
        A description of each table as it was written, and notes for the user.
    """
    written = {}
    row_files = {}
    notes = []
    tables = [source_table.table for source_table in inputs.values()]
    # Readers of a Parquet folder skip a file whose name starts with an underscore.
    for name, stem in hps.folder_names(tables, leading="table").items():
        source_table = inputs[name]
        table = source_table.table
        file_names = vectors.file_names(stem, to)
        paths = [folder / file_name for file_name in file_names]
        survey = vectors.StringSurvey()
        if table.has_string_keys:
            survey = vectors.StringSurvey.of(source_table.chunks([STRING_KEY_COLUMN], folder))
        if to == "npy":
            vectors.write_npy(paths, table, source_table.num_rows, chunks(source_table), survey)
        else:
            vectors.write_parquet(paths[0], table, chunks(source_table), survey)
        row_files[name] = file_names[0]
        notes.append(f"Table {quoted(name)} is in {' and '.join(file_names)}.")
        if to == "parquet" and not survey.is_utf8:
            notes.append(f"Some keys of table {quoted(name)} are not UTF-8, so all are binary.")
        size = sum(path.stat().st_size for path in paths)
        written[name] = replace(source_table, table=_as_vectors(table), num_bytes=size, held=None)
    vectors.write_index(folder, row_files)
    return written, notes


def _as_vectors(table: StoredTable) -> StoredTable:
    """Describes a table as Parquet or .npy files hold it: float32 rows and any string keys."""
    columns = {}
    if table.has_string_keys:
        columns[STRING_KEY_COLUMN] = table.columns[STRING_KEY_COLUMN]
    columns[ROWS] = StoredColumn(ROW_DTYPE, table.output_dim)
    return replace(table, columns=columns, pieces=(), increments=())


def _write_dump(
    folder: Path,
    kind: str,
    source: TableFolder,
    inputs: dict[str, SourceTable],
    chunks: ReadChunks,
    options: Options,
) -> None:
    """Writes the tables as a dump in `folder`. A "checkpoint" also keeps the rest of the model."""
    dump = source.dump
    manifest = Manifest(new_id(), kind, {}, metadata=dump.manifest.metadata if dump else {})
    if dump and kind == "checkpoint":
        manifest = replace(manifest, layers=dump.manifest.layers, owners=dump.manifest.owners)
    with DumpWriter(folder, manifest.id) as writer:
        for name, source_table in inputs.items():
            table = source_table.table
            manifest.tables[name] = _write_table(writer, table, chunks(source_table), options)
        if dump and not options.rows_only:
            manifest.candidates.update(_write_candidates(writer, dump, options))
        if dump and kind == "checkpoint":
            for name, values in dump.read_arrays().items():
                manifest.arrays[name] = writer.write_array(values)
    if dump:
        # Raises if what was read from a bucket fails its checksums.
        dump.finish_reading()
    write_manifest(folder, manifest)


def _write_candidates(writer: DumpWriter, dump: Dump, options: Options) -> dict[str, StoredTable]:
    """Writes the chosen tables' keys that await admission, and returns them by new table name.

    They are the keys that a dynamic table has counted, but not yet given a row.
    """
    same_dtype = replace(options, dtype=None)
    written = {}
    for name, reader in dump.candidates.items():
        if not options.tables or name in options.tables:
            table = replace(reader.table, name=options.renames.get(name, name))
            written[table.name] = _write_table(writer, table, reader.chunks(), same_dtype)
    return written


def _write_table(
    writer: DumpWriter, table: StoredTable, chunks: Chunks, options: Options
) -> StoredTable:
    """Writes a table's rows as one set of files for each shard, and returns its manifest entry."""
    partition = _new_partition(table, options)
    encoder = Encoder(table.name, table.columns, options.dtype)
    allow_open_files(partition.num_shards * (len(encoder.columns) + 2))
    streams: dict[int, PieceStream] = {}
    for ids, stored in chunks:
        values = encoder(stored)
        for shard, rows in indices_by_value(partition.owner(ids)):
            if shard not in streams:
                shard_ids = None if table.has_keys else partition.shard_ids(shard)
                streams[shard] = PieceStream(writer, encoder.columns, shard_ids)
            shard_values = {name: column.take(rows, 0) for name, column in values.items()}
            streams[shard].append(ids[rows], shard_values)
    pieces = tuple(piece for shard in sorted(streams) for piece in streams[shard].finish())
    error = combined_error([encoder.error_sums()])
    if error and table.error:
        # Rounded twice: the sums bound the distance from the trained rows.
        error = {key: error[key] + table.error[key] for key in error}
    error = error or table.error
    return replace(table, columns=encoder.columns, error=error, pieces=pieces, increments=())


def _new_partition(table: StoredTable, options: Options) -> Partition:
    """Returns how to shard a table: as the options say, or else as it was saved.

    It has one rank for each shard, so that an id's owner is its shard.
    """
    shards = options.shards or max(len(table.pieces), 1)
    if table.input_dim is None or table.has_keys:
        return Partition("hash", 0, shards, shards, has_string_keys=table.has_string_keys)
    has_consecutive_ids = len(table.pieces) > 1 and table.pieces[0].step == 1
    kind = options.partition or ("div" if has_consecutive_ids else "mod")
    return Partition(kind, table.input_dim, shards, shards)
