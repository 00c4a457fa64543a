"""Look at the programs around a trainer in a command: shells, and launchers of other nodes."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tokenmill.base.errors import UsageError, require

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
CONTAINERS = r"apptainer|singularity|docker|podman(-hpc)?|enroot|shifter|ch-run|--container-image.*"
# One command of a script: all up to a separator that is outside quotes.
COMMAND = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|[^\n;|&])+""", re.DOTALL)
OPENING = re.compile(r"\s*(?:(?:then|do|else|\{|function\s+\w+|\w+\s*\(\))\s+)*")
LOOKS_ONLY = re.compile(r"(?:if\s+)?(?:echo|printf|logger|test|\[\[?|:)(?:\s|$)")
IDLE = re.compile(r"(?:exec\s+)?(?:true|sleep|read|exit|kill|cat|ls|hostname|set)(?:\s|$)|\s*$")
ASSIGNMENT = re.compile(r"""(?:local\s+)?(\w+)\+?=(?:"[^"]*"|\(.*\)|\S*)\s*""", re.DOTALL)


class Script(NamedTuple):
    name: str
    text: str  # Without its comments.
    eats_first: bool = False  # `sh -c TEXT` takes the next word for $0, which "$@" leaves out.

    @property
    def commands(self) -> list[str]:
        found = COMMAND.findall(re.sub(r"\\\n|\d?>&\d", " ", self.text))
        return [OPENING.sub("", command, count=1) for command in found]

    def hands_on(self, variable: str) -> bool:
        """Whether the variable, which is a regex, reaches a command that does more than log it."""
        names = [variable]
        for command in self.commands:
            is_used = re.search(rf"\$\{{?(?:{'|'.join(names)})", command)
            if is_used and not LOOKS_ONLY.match(command):
                if not (assigned := ASSIGNMENT.fullmatch(command)):
                    return True
                names.append(rf"{assigned[1]}\b")
        return False

    @property
    def passes_arguments(self) -> bool:
        return self.hands_on("[@*]") and not self.eats_first

    @property
    def passes_data(self) -> bool:
        """Whether it hands on $TOKENMILL_DATA, or starts a program that may read it."""
        programs = set(re.findall(r"[\w./-]+\.(?:py|sh)\b", self.text)) - {self.name}
        return self.hands_on("TOKENMILL_DATA") or any(
            "TOKENMILL_DATA" in read_start(program) for program in programs
        )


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


def is_idle(command: Sequence[str]) -> bool:
    """Whether the command only prints or waits, as when a user tries `exec` out."""
    script = shell_script(command)
    commands = script.commands if script else [Path(command[0]).name]
    starts_more = script is not None and re.search(r"\$\(|`", script.text)
    return not starts_more and all(LOOKS_ONLY.match(each) or IDLE.match(each) for each in commands)


def require_data_passed(command: Sequence[str]) -> None:
    """Refuse a script whose trainer would never learn where the staged data is."""
    script = shell_script(command)
    if script is None or script.passes_arguments or script.passes_data or is_idle(command):
        return
    require(
        not script._replace(eats_first=False).passes_arguments,
        f"{script.name} takes the first flag for $0. Put the word `sh` after its script.",
    )
    raise UsageError(
        f'{script.name} passes on neither "$@" nor $TOKENMILL_DATA, so the trainer would read '
        'whatever data the script names. End its training line with "$@", and remove its own data '
        "flags. If the trainer finds $TOKENMILL_DATA by itself, give `exec` the option --for none."
    )


def program_of(command: Sequence[str]) -> str:
    """The name of the script that a command is there to start."""
    script, programs = shell_script(command), (word for word in command if word.endswith(".py"))
    return Path(script.name if script else next(programs, command[0])).name


def starts_container(command: Sequence[str]) -> bool:
    script = shell_script(command)
    words = [*command, *(script.text.split() if script else ())]
    return any(re.fullmatch(CONTAINERS, Path(word.partition("=")[0]).name) for word in words)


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
