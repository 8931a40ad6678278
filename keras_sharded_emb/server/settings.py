"""What the operator chooses. The command reads the defaults here, so this imports no library."""

from dataclasses import dataclass

# How long a request's body may take to arrive, and the requests in hand to finish on SIGTERM.
BODY_SECONDS = DRAIN_SECONDS = 30.0


@dataclass(frozen=True)
class ServerSettings:
    name: str = "model"
    host: str = "127.0.0.1"
    port: int = 8501
    grpc_port: int | None = None
    batching: bool = True
    max_batch_size: int = 256
    max_request_bytes: int = 8 << 20
    max_request_values: int = 1_000_000
    max_queue: int = 512
    threads: int = 2
    poll_seconds: float = 0.25
