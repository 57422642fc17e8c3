"""Bytes by key, in a folder that many processes share, up to a limit on its size.

Each process appends to a file of its own and reads everybody's, so nothing needs a lock. A record that is cut short or
damaged is not found, and whoever needs it computes it again. At the limit, the files that were used longest ago go.
"""

import logging
import os
import struct
import uuid
import zlib
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)

HEADER = struct.Struct("<16sQI")  # the key, the content's length, and a checksum of both key and content
LOOK_EVERY_BYTES = 2**26  # so that processes which write at once see each other's entries, and the folder's size


class Shelf:
    def __init__(self, folder: Path, name: str, limit: int) -> None:
        """Files of another `name` are never read, but count towards the limit."""
        self.folder, self.name, self.limit = folder, name, limit
        self.own = folder / f"{name}-{uuid.uuid4().hex[:12]}.bin"
        self.places: dict[bytes, tuple[Path, int, int, int]] = {}
        self.known_sizes: dict[Path, int] = {}
        self.size = 0
        self.written_since_refresh = 0
        self.is_full = False
        self.used = {self.own}
        self.at_start = self._files()

    def refresh(self) -> None:
        """Finds what has been added since."""
        self.size = self.written_since_refresh = 0
        for path in self.folder.glob("*.bin"):
            with suppress(OSError):  # the folder may be deleted at any time
                size = path.stat().st_size
                self.size += size
                if path.name.startswith(self.name) and size > self.known_sizes.get(path, 0):
                    self._index(path, size)

    def get(self, key: bytes) -> bytearray | None:
        if key not in self.places:
            return None
        path, offset, length, checksum = self.places[key]
        content = bytearray(length)
        with suppress(OSError), path.open("rb") as file:
            file.seek(offset)
            if file.readinto(content) == length and _checksum(key, content) == checksum:
                if path not in self.used:
                    self.used.add(path)
                    with suppress(OSError):  # it may be another user's
                        os.utime(path)
                return content
        del self.places[key]
        return None

    def put(self, key: bytes, content: bytes, share: float = 1.0) -> None:
        """Only while the folder stays within that share of its limit."""
        room = share * self.limit - HEADER.size - len(content)
        if self.size > room and not self.is_full:
            self._evict(room, spares_own_name=share < 1)
        if self.is_full or self.size > room:
            if share == 1 and not self.is_full:
                self._give_up(f"has reached compute.frozen_cache_gb={self.limit / 1e9:g}")
            return
        checksum = _checksum(key, content)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with self.own.open("ab") as file:
                file.write(HEADER.pack(key, len(content), checksum) + content)
                end = file.tell()
        except OSError as error:
            self._give_up(f"cannot be written ({error.strerror})")
            return
        self.places[key] = self.own, end - len(content), len(content), checksum
        self.known_sizes[self.own] = end
        self.size += HEADER.size + len(content)
        self.written_since_refresh += len(content)
        if self.written_since_refresh >= LOOK_EVERY_BYTES:
            self.refresh()

    def _files(self) -> set[tuple[int, int, Path]]:
        """With the time of their last use, and their size."""
        files = set()
        for path in self.folder.glob("*.bin"):
            with suppress(OSError):
                files.add((path.stat().st_mtime_ns, path.stat().st_size, path))
        return files

    def _evict(self, room: float, spares_own_name: bool) -> None:
        """Never a file that was used since this run began: it or a run beside it needs that in the next epoch."""
        for _, size, path in sorted(self.at_start & self._files()):
            if self.size <= room:
                break
            if path in self.used or (spares_own_name and path.name.startswith(self.name)):
                continue
            with suppress(OSError):
                path.unlink()
                self.size -= size
                self.known_sizes.pop(path, None)
                self.places = {key: place for key, place in self.places.items() if place[0] != path}

    def _give_up(self, why: str) -> None:
        self.is_full = True
        log.warning(
            "%s %s. What it lacks is computed each time, which is slower and gives the same. It may be deleted.",
            self.folder,
            why,
        )

    def _index(self, path: Path, size: int) -> None:
        offset = self.known_sizes.get(path, 0)
        with path.open("rb", buffering=0) as file:
            while offset + HEADER.size <= size:
                file.seek(offset)
                key, length, checksum = HEADER.unpack(file.read(HEADER.size))
                if offset + HEADER.size + length > size:
                    break
                self.places[key] = path, offset + HEADER.size, length, checksum
                offset += HEADER.size + length
        self.known_sizes[path] = offset


def _checksum(key: bytes, content: bytes | bytearray) -> int:
    return zlib.crc32(content, zlib.crc32(key))
