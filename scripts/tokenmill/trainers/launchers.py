"""Look at the programs around a trainer in a command: shells, and launchers of other nodes."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
LONGEST_SCRIPT = 1 << 20
# These start processes on other nodes. Launchers with options listed do so only with one of them.
FAN_OUT: dict[str, tuple[str, ...]] = {
    "deepspeed": ("--hostfile", "-H"),
    "mpirun": ("--hostfile", "-hostfile", "--machinefile", "-machinefile", "--host", "-host", "-H"),
    "mpiexec": ("--hostfile", "-hostfile", "-f", "--host", "-host", "-hosts", "-H"),
    "srun": (),
    "pdsh": (),
}


class Script(NamedTuple):
    name: str
    text: str  # Without its comments.
    eats_first: bool = False  # `sh -c TEXT` takes the next word for $0, which "$@" leaves out.

    @property
    def passes_arguments(self) -> bool:
        return bool(re.search(r"\$\{?[@*]", self.text)) and not self.eats_first


def read_start(path: str | Path, size: int = LONGEST_SCRIPT) -> str:
    """Nothing is read from a pipe, since the command itself must find it full."""
    try:
        if not Path(path).is_file():
            return ""
        with open(path, "rb") as file:
            return file.read(size).decode(errors="replace")
    except (OSError, ValueError):
        return ""


def shebang(program: str) -> list[str]:
    """The interpreter that a program names in its first line, with its options."""
    line = read_start(shutil.which(program) or program, 512).partition("\n")[0]
    words = line[2:].split() if line.startswith("#!") else []
    return words[1:] if words and Path(words[0]).name == "env" else words


def _script(name: str, text: str, eats_first: bool = False) -> Script:
    return Script(name, re.sub(r"(?m)(^|\s)#.*", "", text), eats_first)


def shell_script(command: Sequence[str]) -> Script | None:
    """The shell script that would get any words added to the command, if it can be read."""
    for at, word in enumerate(command):
        if Path(word).name in SHELLS:
            rest = list(command[at + 1 :])
            for number, option in enumerate(rest):
                if re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", option) and rest[number + 1 :]:
                    text, *after = rest[number + 1 :]
                    return _script(f"`{word} -c`", text, not after or after[0].startswith("--"))
                if text := read_start(option):
                    return _script(option, text)
            return None
        # A program on PATH that is a script, such as a pyenv shim, only starts the real one.
        is_local = "/" in word and at == 0 and not Path(word).name.startswith("python")
        is_shell = is_local and any(Path(w).name in SHELLS for w in shebang(word)[:1])
        if (is_shell or word.endswith(".sh")) and (text := read_start(shutil.which(word) or word)):
            return _script(word, text)
        if word.endswith(".py"):
            break
    return None


def lost_flags(command: Sequence[str]) -> list[str]:
    """A notice if the words that are added to the command would never reach the trainer."""
    script = shell_script(command)
    if script is None or script.passes_arguments:
        return []
    if script.eats_first and script._replace(eats_first=False).passes_arguments:
        return [f"{script.name} takes the first flag for $0. Put the word `sh` after its script"]
    return [
        f'{script.name} does not pass "$@" on, so the trainer will not get the staged data, and '
        'will read whatever the script names. End its training line with "$@" and remove its own '
        "data flags. If it reads $TOKENMILL_DATA instead, use --for none"
    ]


def unstaged_nodes(command: Sequence[str]) -> list[str]:
    """A notice if the command starts processes on nodes where this `exec` does not run."""
    name, options = Path(command[0]).name, {word.partition("=")[0] for word in command[1:]}
    if name not in FAN_OUT or "--no_ssh" in options:
        return []
    if FAN_OUT[name] and options.isdisjoint(FAN_OUT[name]):
        return []
    return [
        f"{name} starts other nodes, but `exec` has staged only this one. Run `exec` on every "
        "node, as in `srun tokenmill exec ... -- torchrun ...`: see docs/staging.md"
    ]
