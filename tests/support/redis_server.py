"""A real Redis or Valkey on loopback, which keeps nothing when it stops."""

import os
import shutil
import socket
import subprocess
import time

import redis
from support.launch import PROGRAMS


class RedisServer:
    def __init__(self, folder, password=None):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url)
        path = f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"
        program = shutil.which("redis-server", path=path) or shutil.which(
            "valkey-server", path=path
        )
        assert program, "There is no redis-server or valkey-server. `make test` installs one."
        self._command = [program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self._command += ["--dir", str(folder), "--requirepass", password or ""]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        for _ in range(1000):
            assert self._process.poll() is None, "The store did not start."
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", self.port)):
                    return
            time.sleep(0.01)
        raise TimeoutError("The store did not start.")

    def stop(self):
        self._process.kill()
        self._process.wait()
