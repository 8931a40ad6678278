"""What holds for every test, and for each process that one starts."""

import os
import socket
from unittest import mock

import pytest
from support.object_server import client_variables


@pytest.fixture(scope="session", autouse=True)
def no_cloud():
    """An `s3://` address that a test gave no server meets a closed port, and never a real cloud."""
    with socket.socket() as closed, mock.patch.dict(os.environ):
        closed.bind(("127.0.0.1", 0))
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(client_variables(f"http://127.0.0.1:{closed.getsockname()[1]}"))
        yield
