"""`tokenmill stage` and `tokenmill exec`, which run on a node that will train."""

import os
import shlex
import shutil
import signal
from argparse import Namespace
from contextlib import AbstractContextManager

from tokenmill.base.errors import UsageError, require
from tokenmill.publish.stage import Stager, staging
from tokenmill.trainers.interface import ResumeOptions


def _staging(args: Namespace) -> AbstractContextManager[Stager]:
    shared = None if args.data is None else args.data == "shared"
    window = args.max_size, args.from_sample
    return staging(args.bundle, args.scratch, args.seen_as, shared, args.verify, *window)


def stage_command(args: Namespace) -> None:
    with _staging(args) as stager:
        staged = stager.stage(args.trainer)
    print(shlex.join(staged.flags))


def exec_command(args: Namespace) -> None:
    from tokenmill.publish.command import prepare_command

    if not shutil.which(args.rest[0]):
        raise UsageError(f"{args.rest[0]} is not a program on this node's PATH. Check the command.")
    options = ResumeOptions(args.checkpoints, args.consumed_samples, args.accept_new_data)
    require(args.checkpoints != "", "--checkpoints is empty text. Is a variable unset?")
    with _staging(args) as stager:
        command = prepare_command(stager, args.trainer, args.rest, options)
    for ignored in signal.SIGPIPE, signal.SIGXFSZ:  # Python's own choice must not be inherited
        signal.signal(ignored, signal.SIG_DFL)
    places = {"TOKENMILL_DATA": stager.seen_data, "TOKENMILL_BUNDLE": str(stager.bundle)}
    os.execvpe(command[0], command, args.environment | places)
