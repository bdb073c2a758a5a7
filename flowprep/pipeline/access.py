"""Reaching a scheduler: its address, the credentials that it asks for, and the file that holds both."""

import datetime
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from flowprep.errors import FlowprepError
from flowprep.store.files import publish

_POLL_SECONDS = 0.2
_CLOCK_SLACK = datetime.timedelta(days=1)  # another node's clock may be behind
_LIFETIME = datetime.timedelta(days=365)


class Credentials(msgspec.Struct, frozen=True):
    """A TLS key and its self-signed certificate, as PEM. Both ends of a connection must prove that they have them."""

    certificate: str
    key: str

    def __repr__(self) -> str:
        return "Credentials(...)"


class SchedulerAccess(msgspec.Struct, frozen=True):
    """As JSON, this is the file that `flowprep scheduler` writes. The file of `dask scheduler` reads as one, too."""

    address: str
    credentials: Credentials | None = None


def new_credentials() -> Credentials:
    """Like Dask's `Security.temporary`, whose RSA key is slow to make and whose certificate trusts every clock."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "flowprep")])
    now = datetime.datetime.now(datetime.UTC)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SLACK)
        .not_valid_after(now + _LIFETIME)
        .sign(key, hashes.SHA256())
    )
    return Credentials(
        certificate.public_bytes(Encoding.PEM).decode(),
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
    )


def dask_security(credentials: Credentials | None) -> Any:
    """Dask's `security` argument. Without credentials it is None, and Dask's own configuration decides."""
    from distributed import Security

    if credentials is None:
        return None
    roles = {}
    for role in ("client", "scheduler", "worker"):
        roles[f"tls_{role}_cert"] = credentials.certificate
        roles[f"tls_{role}_key"] = credentials.key
    # Ciphers that are configured for another cluster may not suit this key.
    return Security(require_encryption=True, tls_ca_file=credentials.certificate, tls_ciphers=None, **roles)


def find_scheduler(address_or_file: str, wait_seconds: float = 0) -> SchedulerAccess:
    """What the user means by `--scheduler`. A file is given `wait_seconds` to appear."""
    if ":" in address_or_file and not os.path.exists(address_or_file):
        return SchedulerAccess(address_or_file)
    deadline = time.monotonic() + wait_seconds
    while (access := _read(Path(address_or_file))) is None:
        if time.monotonic() >= deadline:
            raise FlowprepError(
                f"{address_or_file} does not exist or is not a scheduler file; start `flowprep scheduler` first"
            )
        time.sleep(_POLL_SECONDS)
    return access


@contextmanager
def scheduler_file(path: Path, access: SchedulerAccess) -> Iterator[None]:
    """Keep `access` in a file that only its owner can read. It replaces an earlier scheduler's, and nothing else."""
    if path.exists() and _read(path) is None:
        raise FlowprepError(f"{path} exists and is not a scheduler file; give another name")
    _write_private(path, msgspec.json.encode(access))
    try:
        yield
    finally:
        if _read(path) == access:
            path.unlink()


def _read(path: Path) -> SchedulerAccess | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=SchedulerAccess)
    except (FileNotFoundError, IsADirectoryError, UnicodeDecodeError, msgspec.DecodeError):
        return None


def _write_private(path: Path, data: bytes) -> None:
    try:
        descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")  # with the mode 600
    except OSError as error:
        raise FlowprepError(f"cannot write {path}: {error.strerror}") from None
    try:
        with open(descriptor, "wb") as file:
            if os.stat(partial).st_mode & 0o077:
                raise FlowprepError(f"the file system of {path} cannot keep a file private; put it in your home")
            file.write(data)
        publish(Path(partial), path)
    finally:
        Path(partial).unlink(missing_ok=True)
