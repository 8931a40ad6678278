"""A real store that is shared, full, hanging or failing over, and publishers that are killed."""

import contextlib
import itertools
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.fixtures import stored
from support.increments import rewrite_table, scattered_keys
from support.paths import FIXTURES
from support.redis_server import RedisServer
from support.release_fixtures import batch
from support.serving import Published, assert_serves

import keras_sharded_emb as kse
from benchmarks.server.processes import wait_until
from keras_sharded_emb.cli.main import main
from keras_sharded_emb.format.dump import sorting
from keras_sharded_emb.format.dump.table_reader import TableReader
from keras_sharded_emb.serving.server.settings import ServerSettings
from keras_sharded_emb.serving.server.version import ModelVersion
from keras_sharded_emb.serving.store import buckets, leases, lock, reading
from keras_sharded_emb.serving.store.connection import StoreClient
from keras_sharded_emb.serving.store.lock import PublisherLock
from keras_sharded_emb.serving.store.publishing import Publication
from keras_sharded_emb.serving.store.series import Series


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path) as started:
        yield started


class Items:
    """A model of one table `items`, in which key `k` has the row `k + offset`."""

    def __init__(self, path, server, rows=100, width=2):
        self.path = path
        self.url = server.url
        self.keys = np.arange(rows)
        self.table = kse.DynamicEmbedding(width, name="items")
        ids = keras.Input((), dtype="int64")
        self.model = keras.Model(ids, self.table(ids))

    def export(self, offset, **arguments):
        rows = np.tile(self.keys[:, None] + offset, self.table.output_dim)
        self.table.write_rows(self.keys, rows.astype(np.float32))
        kse.export(self.model, self.path, **arguments)
        return self

    def publish(self, *flags):
        return main(["publish", str(self.path), self.url, *flags])

    def predictor(self):
        return kse.Predictor(self.path, store=self.url, cache_bytes=1 << 16)

    def assert_served(self, offset, predictor=None):
        found = (predictor or self.predictor()).read_rows("items", self.keys)
        assert (found == self.keys[:, None] + offset).all()


def count(server, kind):
    return len(server.client.keys(f"kse:{kind}:*"))


def test_two_models_with_a_table_of_one_name_are_both_served(tmp_path, server):
    first = Items(tmp_path / "first", server)
    second = Items(tmp_path / "second", server)
    assert first.export(0.5).publish() == 0
    for offset in range(6):
        assert second.export(offset).publish() == 0
    first.assert_served(0.5)
    second.assert_served(5)
    assert count(server, "export") == 1 + 4

    # A copy of an export is another model, and outlives the first.
    copy = Items(shutil.copytree(second.path, tmp_path / "copy"), server)
    assert copy.publish() == 0 and second.publish() == 0 and second.publish("--remove") == 0
    copy.assert_served(5)
    assert copy.publish("--remove") == 0 and first.publish("--remove") == 0
    assert server.contents() == {}


def test_a_name_makes_exports_at_several_paths_one_model(tmp_path, server):
    items = Items(None, server)
    for day in range(3):
        items.path = tmp_path / f"day-{day}"
        assert items.export(day).publish("--name", "shop", "--keep", "2") == 0
    assert count(server, "export") == 2
    items.assert_served(2)


@pytest.mark.parametrize("flags", [(), ("--name", "shop")])
def test_a_model_is_removed_after_its_export_is_gone(tmp_path, server, capsys, flags):
    other = Items(tmp_path / "other", server)
    assert other.export(7).publish() == 0
    before = server.contents()
    items = Items(tmp_path / "export", server)
    assert items.export(0).publish(*flags) == 0 and items.export(1).publish(*flags) == 0
    shutil.rmtree(items.path)
    assert items.publish("--remove", *flags) == 0
    assert capsys.readouterr().out.endswith(": 2.\n")
    assert server.contents() == before
    assert items.publish("--remove") == 1 and "--name" in capsys.readouterr().err


def test_a_removal_does_not_guess_among_the_models_of_one_path(tmp_path, server, capsys):
    items = Items(tmp_path / "export", server)
    assert items.export(0).publish() == 0
    ids = items.model.input
    kse.export(keras.Model(ids, kse.ShardedEmbedding(9, 2, name="new")(ids)), items.path)
    assert items.publish() == 0
    shutil.rmtree(items.path)
    assert items.publish("--remove") == 1 and "2 models" in capsys.readouterr().err
    assert count(server, "export") == 2


def test_a_model_that_gains_a_table_keeps_its_versions(tmp_path, server):
    items = Items(tmp_path / "export", server)
    assert items.export(0).publish() == 0
    ids = items.model.input
    items.model = keras.Model(ids, items.table(ids) + kse.ShardedEmbedding(9, 2, name="new")(ids))
    for _ in range(2):
        kse.export(items.model, items.path, incremental=True)
        assert items.publish("--keep", "2") == 0
    assert (count(server, "series"), count(server, "export")) == (1, 2)
    items.assert_served(0)


def test_a_reader_that_follows_its_folder_keeps_its_version(tmp_path, server, monkeypatch):
    """Here another model has taken its name."""
    monkeypatch.setattr(leases, "LEASE_SECONDS", 4)
    own = Items(tmp_path / "own", server).export(0.5)
    other = Items(tmp_path / "other", server)
    assert own.publish("--name", "shop") == 0
    predictor = own.predictor()
    for offset in range(3):
        other.export(offset)
        assert not predictor.reload()
        assert other.publish("--name", "shop", "--keep", "2") == 0
    own.assert_served(0.5, predictor)
    wait_until(lambda: not count(server, "followers"), "the lease to end", 30)
    assert other.publish("--name", "shop", "--keep", "2") == 0
    assert count(server, "export") == 2


def test_publications_that_outrun_a_reload_spare_both_its_versions(tmp_path, server, monkeypatch):
    items = Items(tmp_path / "export", server).export(0)
    assert items.publish() == 0
    predictor = items.predictor()
    assert items.export(1).publish() == 0
    activate = reading.StoredRows.activate

    def slow_activate(rows):
        for offset in range(2, 7):
            assert items.export(offset).publish() == 0
        # Through the export itself, since a `Predictor` would wait for this reload to end.
        items.assert_served(0, predictor._followed.export)
        activate(rows)

    monkeypatch.setattr(reading.StoredRows, "activate", slow_activate)
    assert predictor.reload()
    items.assert_served(1, predictor)


def test_a_full_store_takes_a_fifth_copy_or_is_left_as_it_was(tmp_path, server, capsys):
    items = Items(tmp_path / "export", server, rows=40_000, width=64)
    empty = server.client.info("memory")["used_memory"]
    for offset in range(4):
        assert items.export(offset).publish() == 0
    copy = (server.client.info("memory")["used_memory"] - empty) / 4
    four_copies = count(server, "rows")
    server.client.config_set("maxmemory", int(empty + 4.7 * copy))
    for offset in (4, 5):
        assert items.export(offset).publish() == 0
    assert server.client.info("errorstats")["errorstat_OOM"]["count"]
    assert count(server, "rows") == four_copies
    predictor = items.predictor()

    # With five to keep, no version can make way.
    before = set(server.contents())
    capsys.readouterr()
    assert items.export(6).publish("--keep", "5") == 1
    message = capsys.readouterr().err
    assert "it is full. Raise its maxmemory" in message
    assert len(message) < 300 and "\\x" not in message
    assert set(server.contents()) == before
    items.assert_served(5, predictor)
    assert items.publish() == 0 and predictor.reload()
    items.assert_served(6, predictor)

    server.client.config_set("maxmemory", 1)
    assert items.publish("--remove") == 0 and server.contents() == {}


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_at(number):
    """The publisher makes so many writes and no more, so it cannot clean up either."""
    writes = itertools.count()
    write = PublisherLock.write

    def write_or_die(*arguments, **keywords):
        if next(writes) >= number:
            raise Killed
        write(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PublisherLock, "write", write_or_die)
        yield


def shape_of(server):
    """How many keys there are of each kind, and the sizes of what each bucket holds."""
    contents = server.contents()
    rows = [sorted(map(len, value.values())) for key, value in contents.items() if ":rows:" in key]
    return sorted(key.split(":")[1] for key in contents), sorted(rows)


@pytest.mark.parametrize("is_increment", [False, True])
def test_a_kill_after_any_write_leaves_nothing_behind(tmp_path, server, monkeypatch, is_increment):
    monkeypatch.setattr(buckets, "BATCH", 3)
    items = Items(tmp_path / "export", server).export(0)
    copies = []
    for step in range(4):
        changed = items.keys[step::9]
        items.table.write_rows(changed, np.full((len(changed), 2), -step - 1.0))
        kse.export(items.model, items.path, incremental=is_increment)
        folder = shutil.copytree(items.path, tmp_path / str(step))
        copies.append((folder, items.table.read_rows(items.keys)))
    client = StoreClient(server.url)
    store = reading.CachedStore(server.url, 1 << 16)

    def publish(step):
        return Publication(copies[step][0], client, "shop").run(2)

    def assert_readable(report, step):
        rows = reading.StoredRows(store, store.version_of(report["export"]))
        ones = np.ones(100, np.int64)
        size = np.array([100])
        bags = reading.JoinedBags(items.keys, None, ones, ones.astype(np.float32), size, size)
        assert (rows.read([["items"]], [bags])[0] == copies[step][1]).all()

    clean = {}
    for steps in [(0, 1, 3), (0, 1, 2, 3)]:
        server.client.flushall()
        numbers = [publish(step)["version"] for step in steps]
        clean[numbers[-1]] = shape_of(server)
    for number in itertools.count():
        server.client.flushall()
        publish(0)
        last = publish(1)
        with contextlib.suppress(Killed), killed_at(number):
            publish(2)
            break
        assert_readable(last, 1)
        last = publish(3)
        assert_readable(last, 3)
        assert shape_of(server) == clean[last["version"]]
    assert number > 8


_TERMINATED_HALFWAY = """
import signal, sys
from keras_sharded_emb.cli.main import main
from keras_sharded_emb.serving.store.series import Series

Series.add = lambda *_: signal.raise_signal(signal.SIGTERM)
main(sys.argv[1:])
"""


def test_a_terminated_publication_leaves_neither_rows_nor_its_lock(tmp_path, server):
    items = Items(tmp_path / "export", server)
    assert items.export(0).publish() == 0
    before = server.contents()
    items.export(1)
    command = [sys.executable, "-c", _TERMINATED_HALFWAY, "publish", items.path, server.url]
    status = subprocess.run(command, timeout=120).returncode
    assert server.contents() == before and status == 128 + signal.SIGTERM


def test_a_failed_increment_is_undone_at_once(tmp_path, server, capsys, monkeypatch):
    every = Published(tmp_path, server, capsys).export()
    every.publish()
    before = server.contents()
    monkeypatch.setattr(Series, "add", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        every.export().publish()
    after = server.contents()
    assert after.keys() == before.keys()
    assert all(after[key] == value for key, value in before.items() if ":series:" not in key)


def test_the_lock_outlasts_a_long_sort_and_only_its_holder_writes(tmp_path, server, monkeypatch):
    monkeypatch.setattr(lock, "LOCK_SECONDS", 2.0)
    monkeypatch.setattr(lock, "SECONDS_TO_WAIT", 3.0)
    items = Items(tmp_path / "export", server).export(0)
    sort = sorting.sort_keyed

    def publish(meanwhile):
        def slow_sort(*arguments):
            meanwhile()
            return sort(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(sorting, "sort_keyed", slow_sort)
            Publication(items.path, StoreClient(server.url)).run()

    def try_another():
        with pytest.raises(ConnectionError, match="Another publisher"):
            Publication(items.path, StoreClient(server.url)).run()

    publish(try_another)
    items.assert_served(0)
    before = count(server, "rows")
    items.export(1)
    with pytest.raises(ConnectionError, match="stood still"):
        publish(lambda: server.client.set(*server.client.keys("*:lock"), "another", px=1000))
    assert count(server, "rows") == before
    assert items.publish() == 0
    items.assert_served(1)


def test_increments_do_not_multiply_the_runs_to_sort(tmp_path, server, monkeypatch):
    items = Items(tmp_path / "export", server, rows=2000).export(0)
    for step in range(4):
        changed = items.keys[step::50]
        items.table.write_rows(changed, items.table.read_rows(changed))
        kse.export(items.model, items.path, incremental=True)
    monkeypatch.setattr(sorting, "MERGE_KEYS", 100)
    monkeypatch.setattr(sorting, "RUN_KEYS", 600)
    sort = sorting.sort_keyed
    runs = []

    def counting_sort(chunks, scratch):
        runs.extend(chunks)
        return sort(runs, scratch)

    monkeypatch.setattr(sorting, "sort_keyed", counting_sort)
    assert items.publish() == 0 and len(runs) == 4
    items.assert_served(0)


def test_a_publication_of_all_rows_searches_for_none(tmp_path, server):
    items = Items(tmp_path / "export", server).export(0)
    ids, rows = rewrite_table(items.path, scattered_keys(2000), 4, 8, changed=0.1, deleted=0.05)
    with mock.patch.object(TableReader, "locate", side_effect=AssertionError):
        assert items.publish() == 0
    np.testing.assert_array_equal(items.predictor().read_rows("items", ids), rows)
    stored = [
        data
        for key, value in server.contents().items()
        if ":rows:" in key
        for data in value.values()
    ]
    assert sum(map(len, stored)) == ids.nbytes + rows.nbytes


def test_an_increment_that_would_swell_the_buckets_is_sent_in_full(tmp_path, server):
    items = Items(tmp_path / "export", server, rows=32).export(0)
    assert items.publish() == 0
    items.keys = np.arange(10_000)
    assert items.export(0, incremental=True).publish() == 0
    assert max(map(max, shape_of(server)[1])) < 1024
    items.assert_served(0)


@contextlib.contextmanager
def writes_paused(server):
    server.client.client_pause(600_000, all=False)
    try:
        yield
    finally:
        server.client.client_unpause()


@pytest.mark.parametrize("outage", [RedisServer.hanging, writes_paused])
def test_a_store_that_hangs_is_waited_for_once(tmp_path, server, monkeypatch, outage):
    monkeypatch.setattr(reading, "SECONDS_TO_READ", 1.0)
    items = Items(tmp_path / "export", server).export(0.5)
    assert items.publish() == 0
    predictor = items.predictor()
    predictor.predict([7])
    version = ModelVersion(predictor._followed.export, 1, ServerSettings())
    bodies = [b'{"instances": [%d]}' % key for key in range(64)]
    requests = [version.json_reader.read(body)[0] for body in bodies]
    with outage(server):
        start = time.monotonic()
        answers = version.answer(requests)
        # A wait for each part of the batch would take two minutes.
        assert time.monotonic() - start < 30
    assert [rows.tolist() for rows in answers.pop(7).values()] == [[[7.5, 7.5]]]
    assert all(isinstance(answer, ConnectionError) for answer in answers)
    wait_until(lambda: isinstance(version.answer(requests[:1])[0], dict), "the store", 30)
    items.assert_served(0.5, predictor)


def test_one_huge_bag_takes_bounded_memory(tmp_path, server):
    rows = np.arange(50 * 4096, dtype=np.float32).reshape(50, 4096) % 13
    bags = keras.Input((None,), dtype="int64", ragged=True)
    table = kse.ShardedEmbedding(50, 4096, combiner="sum", weights=rows)
    kse.export(keras.Model(bags, table(bags)), tmp_path / "export")
    assert main(["publish", str(tmp_path / "export"), server.url]) == 0
    predictor = kse.Predictor(tmp_path / "export", store=server.url, cache_bytes=1 << 20)
    ids = np.random.default_rng(0).integers(50, size=100_000)
    tracemalloc.start()
    try:
        found = predictor.predict(tf.RaggedTensor.from_row_lengths(ids, [len(ids)]))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (found == np.bincount(ids) @ rows).all()
    assert peak < 200 << 20


@pytest.mark.parametrize("most_ids", [1, 3, 7])
def test_requests_that_are_read_in_parts_get_the_same_answers(
    tmp_path, server, monkeypatch, most_ids
):
    monkeypatch.setattr(reading, "PART_BYTES", 1024 * most_ids)
    lists = [[], [1, 2], [], [], list(range(9)), [3], [4, 4, 4], []]
    inputs = [keras.Input((None,), dtype=x, ragged=True) for x in ("int64", "int64", "string")]
    tables = [
        kse.ShardedEmbedding(9, 1, combiner="sum", weights=np.arange(9.0)[:, None]),
        kse.ShardedEmbedding(9, 1, combiner="sum", weights=-np.arange(9.0)[:, None]),
        kse.DynamicEmbedding(1, combiner="sum", key_dtype="string"),
    ]
    tables[2].write_rows([str(key) for key in range(9)], 10 * np.arange(9.0)[:, None])
    model = keras.Model(inputs, [table(x) for table, x in zip(tables, inputs, strict=True)])
    kse.export(model, tmp_path / "export")
    assert main(["publish", str(tmp_path / "export"), server.url]) == 0
    texts = [list(map(str, own)) for own in lists]
    found = kse.Predictor(tmp_path / "export", store=server.url).predict([lists, lists, texts])
    for own, factor in zip(found, (1, -1, 10), strict=True):
        assert own[:, 0].tolist() == [factor * sum(ids) for ids in lists]


def test_clients_reconnect_when_the_old_primary_answers_readonly(tmp_path):
    """A link to a socket stands for the name that a failover points at the new primary."""
    with contextlib.ExitStack() as stack:
        # A socket's path must be short.
        sockets = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        old, new = (
            stack.enter_context(RedisServer(tmp_path, flags=["--unixsocket", sockets / name]))
            for name in ("old", "new")
        )
        primary = sockets / "primary"
        primary.symlink_to("old")
        old.client.config_set("repl-diskless-sync-delay", 0)
        new.client.replicaof("127.0.0.1", old.port)
        wait_until(lambda: new.client.info()["master_link_status"] == "up", "the replica", 60)
        items = Items(tmp_path / "export", old).export(0)
        items.url = f"unix://{primary}"
        client = StoreClient(items.url)
        Publication(items.path, client).run()
        predictor = items.predictor()
        wait_until(lambda: count(new, "export"), "the replica", 60)

        new.client.replicaof("no", "one")
        # It never catches up, so whoever stays on it finds no later export.
        old.client.replicaof("127.0.0.1", old.port)
        primary.unlink()
        primary.symlink_to("new")
        Publication(items.export(1).path, client).run()
        assert predictor.reload()
        items.assert_served(1, predictor)
        assert old.client.info("errorstats")["errorstat_READONLY"]["count"] >= 2
        with pytest.raises(ConnectionError, match="read-only replica.*primary"):
            Publication(items.path, StoreClient(old.url)).run()


def test_a_reader_that_may_not_write_is_served(tmp_path, server, capsys):
    every = Published(tmp_path, server, capsys).export()
    every.publish()
    rights = ["on", ">secret", "~kse:*", "+@read", "+@connection", "+eval"]
    server.client.execute_command("ACL", "SETUSER", "reader", *rights)
    predictor = kse.Predictor(every.path, store=server.url.replace("//", "//reader:secret@"))
    every.export().publish()
    assert predictor.reload() and not count(server, "readers")
    assert_serves(predictor, every.rows())


def as_user(server, *rights):
    """Returns the server's address for a user with these rights."""
    server.client.execute_command("ACL", "SETUSER", "user", "reset", "on", ">secret", *rights)
    return server.url.replace("//", "//user:secret@")


def test_a_reader_that_may_only_read_gets_the_rows_of_its_own_version(tmp_path, server):
    items = Items(tmp_path / "export", server, rows=1000).export(0)
    # So few rows change that all versions share their buckets.
    items.keys = items.keys[:2]
    url = as_user(server, "~kse:*", "+@read")
    readers = []
    # Version 10 sorts before version 9 as text.
    for offset in range(10):
        assert items.export(offset, incremental=True).publish() == 0
        if offset >= 7:
            readers.append(kse.Predictor(items.path, store=url))
    for offset, reader in enumerate(readers, 7):
        items.assert_served(offset, reader)

    assert max(map(server.client.hlen, server.client.keys("kse:rows:*"))) > 2
    assert readers[0].reload()
    server.client.delete(*server.client.keys("kse:rows:*"))
    with pytest.raises(ConnectionError, match="has lost rows"):
        items.assert_served(9, readers[0])


def test_a_publisher_without_its_rights_is_told_them_before_it_trains(tmp_path, server):
    items = Items(tmp_path / "export", server)
    model = kse.distribute(items.model)
    model.compile("sgd", "mse")

    def fit(*rights):
        publisher = kse.Publisher(items.path, store=as_user(server, *rights))
        model.fit(np.arange(2), np.ones((2, 2)), verbose=0, callbacks=[publisher])

    for rights in (["~*", "+@read"], ["~*", "+@read", "+@scripting"], ["~other:*", "+@all"]):
        with pytest.raises(ConnectionError, match=r"\+@write \+@scripting"):
            fit(*rights)
    assert items.table.num_rows() == 0
    fit("~kse:*", "+@read", "+@write", "+@scripting")
    assert (items.predictor().read_rows("items", [1]) == items.table.read_rows([1])).all()


def test_what_the_release_published_is_served_and_built_on(server, capsys):
    """The file is `RedisServer.dump` after the release's `publish` of these, in this order."""
    server.load(FIXTURES / "redis_v1.json")
    older = stored("release_1") / "export_int8"
    newest = stored("release_1") / "export_increment"
    with_strings = stored("checkpoint_v4") / "export"

    def assert_served(path):
        found = kse.Predictor(path, store=server.url).predict(batch()[0])
        assert (found == kse.Predictor(path).predict(batch()[0])).all()

    for path in (older, newest, with_strings):
        assert_served(path)
    assert main(["publish", str(newest), server.url, "--keep", "1"]) == 0
    assert "is version 2" in (output := capsys.readouterr().out) and "Rows sent: 0" in output
    assert count(server, "export") == 2
    for path in (newest, with_strings):
        assert_served(path)
        assert main(["publish", str(path), server.url, "--remove"]) == 0
    assert server.contents() == {}
