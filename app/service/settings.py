"""What `serve` was told, and the checks that come before it opens a port."""

import ipaddress
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from flopledger.alerts.settings import AlertSettings
from flopledger.core.errors import FlopledgerError
from flopledger.core.options import Options


@dataclass(frozen=True)
class ServiceSettings:
    store: str = field(repr=False)
    listen: str
    otlp_http_port: int
    otlp_grpc_port: int
    sql_port: int
    dashboard_port: int
    public_url: str | None
    interval_s: float
    retention_days: int
    write_token: str | None = field(repr=False)
    read_token: str | None = field(repr=False)
    tls_cert: Path | None
    tls_key: Path | None
    roles: frozenset[str]
    worker: tuple[int, int]
    """This worker's index from 0, and the number of workers."""
    store_cluster: str | None
    alerts: AlertSettings
    defaults: Options
    label: str | None = None
    """Shown on every page of the dashboard."""

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.listen).is_loopback
        except ValueError:
            return self.listen == "localhost"

    @property
    def owns_alerts(self) -> bool:
        return "alerts" in self.roles and self.worker[0] == 0

    def check(self) -> None:
        tokens = (self.write_token, self.read_token)
        if not self.is_loopback and not all(tokens):
            raise FlopledgerError(
                f"listening on {self.listen} needs both FLOPLEDGER_WRITE_TOKEN and "
                "FLOPLEDGER_READ_TOKEN; `openssl rand -hex 24` makes one"
            )
        if self.write_token and self.write_token == self.read_token:
            raise FlopledgerError(
                "the read and write tokens must differ, or any reader could write"
            )
        if any(token and not (token.isascii() and token.isprintable()) for token in tokens):
            raise FlopledgerError("a token must be printable ASCII, to travel in a header")
        if bool(self.tls_cert) != bool(self.tls_key):
            raise FlopledgerError("TLS needs both --tls-cert and --tls-key")
        if self.tls_cert:
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.tls_cert, self.tls_key)
            except OSError as error:
                raise FlopledgerError(
                    f"cannot load {self.tls_cert} with its key: {error}"
                ) from None

    def local_url(self, port: int) -> str:
        """How a process on this machine reaches that port."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.listen, self.listen)
        return f"http{'s' if self.tls_cert else ''}://{f'[{host}]' if ':' in host else host}:{port}"
