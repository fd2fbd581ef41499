"""Many files in one blob: a plain tar of regular files and folders, in both directions."""

import io
import os
import shutil
import stat
import tarfile
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import IO

PERMISSION_BITS = 0o777
# Levels of folders. The standard library removes and copies folders by recursion, which ends near 1,000.
MAX_DEPTH = 256


class UnsafeArchive(Exception):
    """An archive or a name would reach outside its folder, or is not a plain file or folder."""


def contained(folder: Path, name: str) -> Path:
    """The path that `name` has under `folder`, unless it could lead anywhere else."""
    parts = PurePosixPath(name).parts
    # The root is a part with no name. On Windows a backslash or a drive inside one part makes it several.
    if "\0" in name or not parts or any(part == ".." or Path(part).name != part for part in parts):
        raise UnsafeArchive(f"The name {name!r} does not stay inside its folder.")
    return folder.joinpath(*parts)


def pack(
    members: Iterable[tuple[str, Path | bytes]],
    into: IO[bytes],
    *,
    missing_ok: bool = False,
    times: bool = False,
) -> None:
    """Write (name, source) pairs as a tar. Links are followed. A folder adds only itself.

    Unless modification `times` are kept, the same names, modes and contents give the same bytes.
    """
    form = tarfile.PAX_FORMAT if times else tarfile.GNU_FORMAT
    with tarfile.open(fileobj=into, mode="w|", format=form, bufsize=1 << 16) as archive:
        for name, source in members:
            member = tarfile.TarInfo(name)
            if isinstance(source, bytes):
                member.size = len(source)
                archive.addfile(member, io.BytesIO(source))
                continue
            try:
                status = source.stat()
                member.mode = status.st_mode & PERMISSION_BITS
                if times:  # As text, since a float would lose the last digits.
                    digits = f"{status.st_mtime_ns:011}"
                    member.pax_headers = {"mtime": f"{digits[:-9]}.{digits[-9:]}"}
                if stat.S_ISDIR(status.st_mode):
                    member.type = tarfile.DIRTYPE
                    archive.addfile(member)
                else:
                    member.size = status.st_size
                    with source.open("rb") as content:
                        archive.addfile(member, content)
            except FileNotFoundError:
                if not missing_ok:
                    raise


def measure(content: IO[bytes]) -> tuple[int, str]:
    """The size and SHA-256 of a whole file, which is left at its start."""
    content.seek(0)
    import hashlib  # It loads OpenSSL, and a shim imports this module.

    digest = hashlib.sha256()
    while block := content.read(1 << 20):
        digest.update(block)
    size = content.tell()
    content.seek(0)
    return size, digest.hexdigest()


def unpack(source: IO[bytes], folder: Path, *, replace: bool = True, default_ns: int = 0) -> None:
    """Extract a tar under `folder`, replacing files of the same name rather than writing through them.

    Modes are kept, except that a folder's owner can always use it. Without `replace` such a file is a
    FileExistsError, as are two names that differ only in case on a disk that ignores it.
    Modification times are those in the archive, or else `default_ns`, or else the present.
    """
    times: dict[Path, int] = {}
    made: set[Path] = set()
    try:
        with tarfile.open(fileobj=source, mode="r:") as archive:
            for member in archive:
                target = contained(folder, member.name)
                seconds, _, fraction = member.pax_headers.get("mtime", "").partition(".")
                if time_ns := int(f"{seconds}{fraction:0<9.9}") or default_ns:
                    times[target] = time_ns
                if member.isdir():
                    target.mkdir(parents=True, exist_ok=True)
                    target.chmod(member.mode & PERMISSION_BITS | stat.S_IRWXU)
                    continue
                content = archive.extractfile(member) if member.isreg() else None
                if content is None:
                    raise UnsafeArchive(f"{member.name!r} is neither a regular file nor a folder.")
                if target.parent not in made:
                    target.parent.mkdir(parents=True, exist_ok=True)
                    made.add(target.parent)
                if replace:
                    target.unlink(missing_ok=True)
                with target.open("xb") as file:
                    shutil.copyfileobj(content, file)
                os.chmod(target, member.mode & PERMISSION_BITS)
        for target, time_ns in times.items():  # Last, since filling a folder changes its time.
            os.utime(target, ns=(time_ns, time_ns))
    except (tarfile.TarError, ValueError, OverflowError) as error:
        raise UnsafeArchive(f"The archive is damaged: {error}.") from error
