"""Reads the content of shipped files, however a launch would pack them."""

import io
import stat
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from reef_azbatch.errors import BadInput
from reef_azbatch.protocol import archive
from reef_azbatch.storage.file_scan import LoneFile, Pack, Piece, Remote, Snapshot

Member = tuple[tarfile.TarInfo, IO[bytes] | None]


def members(pieces: Iterable[Piece]) -> Iterator[Member]:
    """Each local file with its content, which is open until the next is taken, and each folder with None."""
    for piece in pieces:
        if isinstance(piece, Snapshot):
            with tarfile.open(fileobj=io.BytesIO(piece.tar)) as tar:
                yield from ((member, tar.extractfile(member)) for member in tar)
        elif isinstance(piece, LoneFile | Pack):
            for entry in piece.entries if isinstance(piece, Pack) else [piece.entry]:
                yield from member_for(entry.name, entry.source)


def member_for(name: str, source: Path) -> Iterator[Member]:
    try:
        status, member = source.stat(), tarfile.TarInfo(name)
        member.mode = stat.S_IMODE(status.st_mode)
        if stat.S_ISDIR(status.st_mode):
            member.type = tarfile.DIRTYPE
            yield member, None
        else:
            member.size = status.st_size
            with source.open("rb") as content:
                yield member, content
    except OSError as error:
        raise BadInput(f"Cannot ship {source}: {error.strerror}. Check the file.") from None


def checksums(found: Iterable[Member]) -> dict[str, str]:
    return {member.name: archive.measure(content)[1] for member, content in found if content}


def urls(pieces: Iterable[Piece], *, with_sas: bool) -> dict[str, str]:
    return {
        piece.name: f"{piece.url}?{piece.url.sas}" if with_sas and piece.url.sas else str(piece.url)
        for piece in pieces
        if isinstance(piece, Remote)
    }
