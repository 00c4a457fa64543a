"""Find a node's scratch folder, and make sure that nobody else controls it."""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path

from tokenmill.base.allocation import is_named_for_job
from tokenmill.base.errors import TokenmillError, UsageError
from tokenmill.base.files import HOST, SCRATCH_ROOT

VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::-([^}]*))?\})")


def expand(scratch: str) -> Path:
    """$NAME, ${NAME} and ${NAME:-default}, with this node's values. No shell sees the text."""

    def value(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        found = os.environ.get(name) or match[3]
        if found is None and name == "USER":
            import getpass

            return getpass.getuser()
        if found is None:
            raise UsageError(f"the scratch folder {scratch} uses ${name}, which is not set here.")
        return found

    if not (expanded := VARIABLE.sub(value, scratch)):
        raise UsageError("the scratch folder is empty text. Is a variable unset?")
    return Path(os.path.abspath(os.path.expanduser(expanded)))


def lasts_one_job(scratch: str) -> bool:
    """Whether this scratch is named for the current SLURM job, or mounted for it alone."""
    if is_named_for_job(scratch):
        return True
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return False
    folder = expand(scratch)
    names = [os.environ.get(m[1] or m[2], "") for m in VARIABLE.finditer(scratch)]
    mounts = Path("/proc/self/mountinfo")
    for line in mounts.read_text().splitlines() if mounts.exists() else []:
        root, point = line.split()[3:5]
        if point != "/" and folder.is_relative_to(point):
            names.append(root)
    return any(re.search(rf"(?:/|job[._-]?|slurm[._-]?|\.){job}(?:[/.]|$)", name) for name in names)


def root_in(scratch: Path) -> Path:
    return scratch / SCRATCH_ROOT


def _refuse(path: Path, cause: str) -> TokenmillError:
    return TokenmillError(
        f"{path} {cause}, so data staged there could be swapped. Remove it on {HOST}, or use a "
        "scratch folder of your own, such as /local/$USER."
    )


def own_folder(path: Path) -> Path:
    """Make `path` if need be. It must be a real folder of this user's."""
    with suppress(FileExistsError):
        path.mkdir(mode=0o755)
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode):
        raise _refuse(path, "is a link" if stat.S_ISLNK(status.st_mode) else "is not a folder")
    if status.st_uid != os.getuid():
        raise _refuse(path, f"belongs to another user (uid {status.st_uid})")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise _refuse(path, "can be written by other users")
    return path


def own_subfolder(root: Path, path: Path) -> Path:
    for name in path.relative_to(root).parts:
        root = own_folder(root / name)
    return root


def _is_shut_in(scratch: Path) -> bool:
    """Whether a folder of this user's above `scratch` already keeps all others out."""
    above = (folder.stat() for folder in scratch.resolve().parents)
    return any(each.st_uid == os.getuid() and not each.st_mode & 0o077 for each in above)


def claim_root(scratch: Path) -> Path:
    """The scratch folder, and any link on the way to it, may be root's: sites set those up."""
    trusted = (os.getuid(), 0)
    for path in scratch, *scratch.parents:
        if path.is_symlink() and path.lstat().st_uid not in trusted:
            raise _refuse(path, "is another user's link")
    if os.path.lexists(scratch) and not scratch.is_dir():
        raise UsageError(f"the scratch folder {scratch} is not a folder. Name another.")
    scratch.mkdir(parents=True, exist_ok=True)
    if (owner := scratch.stat().st_uid) not in trusted:
        raise _refuse(scratch, f"belongs to another user (uid {owner})")
    root = own_folder(root_in(scratch))
    # Copies are private. A container that runs as another user can still read those in a scratch
    # folder that is shut in, since it mounts that folder without the ones above it.
    if stat.S_IMODE(root.stat().st_mode) != (mode := 0o755 if _is_shut_in(scratch) else 0o700):
        root.chmod(mode)
    return root
