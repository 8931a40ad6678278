"""What `serve` says when it cannot start."""

import socket
import sys

import keras
import pytest

import keras_sharded_emb as kse
from keras_sharded_emb.cli.main import main


@pytest.mark.parametrize(("module", "extra"), [("aiohttp", "serve"), ("redis", "store")])
def test_a_missing_extra_is_named(module, extra, monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(sys.modules, module, None)
    assert main(["serve", str(tmp_path), "--store", f"unix://{tmp_path}/none"]) == 1
    assert f"keras_sharded_emb[{extra}]" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags", ["--port 65536", "--max-queue 0", "--name a/b", "--poll-seconds 0", "--threads x"]
)
def test_a_wrong_flag_is_named(flags, capsys, tmp_path):
    with pytest.raises(SystemExit):
        main(["serve", str(tmp_path), *flags.split()])
    assert f"argument {flags.split()[0]}" in capsys.readouterr().err


def test_a_missing_export_and_a_taken_port_are_named(capsys, tmp_path):
    command = ["serve", str(tmp_path / "serving"), "--port", "0"]
    assert main(command) == 1
    assert "There is no export at" in capsys.readouterr().err
    assert main([*command, "--cache-bytes", "1"]) == 1
    assert "only with --store" in capsys.readouterr().err

    ids = keras.Input((), dtype="int64")
    kse.export(keras.Model(ids, kse.ShardedEmbedding(3, 2)(ids)), tmp_path / "serving")
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        for flag in ("--port", "--grpc-port"):
            assert main([*command, flag, str(taken.getsockname()[1])]) == 1
            assert f"Choose another --host or {flag}" in capsys.readouterr().err
