"""Benchmark files: fetched once, checked against their git blob id, and cached under it."""

import hashlib
import logging
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from cl_sweep.errors import UserError, first_line
from cl_sweep.files import write_atomically

log = logging.getLogger(__name__)

UPSTREAM = "https://raw.githubusercontent.com"
TIMEOUT_SECONDS = 60


def blob_id(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content, usedforsecurity=False).hexdigest()


def needs_network(expected_id: str, mirror: str | None, cache: Path) -> bool:
    return "://" in (mirror or UPSTREAM) and not (cache / "data" / expected_id).is_file()


def fetch(path: str, expected_id: str, mirror: str | None, cache: Path, other_way_out: str = "") -> bytes:
    cached = cache / "data" / expected_id
    if cached.is_file() and blob_id(content := cached.read_bytes()) == expected_id:
        return content
    source = f"{(mirror or UPSTREAM).rstrip('/')}/{path}"
    way_out = f"Set data.mirror (or CL_SWEEP_DATA_MIRROR) to an address or folder that has it{other_way_out}."
    try:
        if "://" in source:
            log.info("Downloading %s", source)
            with urlopen(source, timeout=TIMEOUT_SECONDS) as response:
                content = response.read()
        else:
            content = Path(source).read_bytes()
    except (OSError, HTTPException, ValueError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise UserError(f"Cannot get {source}: {cause}.\n{way_out}") from error
    if blob_id(content) != expected_id:
        raise UserError(f"{source} is damaged or is another file: its git blob id is not {expected_id}.\n{way_out}")
    write_atomically(cached, content)
    return content
