"""Call the user's MODULE:FUNCTION in a job, if its code is still what the plan saw."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from tokenmill.base.errors import TokenmillError
from tokenmill.config.curation import FUNCTION
from tokenmill.plan.attributes import function_attribute


class UserFunction:
    def __init__(self, name: str, key: str) -> None:
        self.name, match = name, FUNCTION.fullmatch(name)
        assert match is not None
        if function_attribute(name).key != key:
            raise TokenmillError(f"the code of {name} changed after this run began. Run again.")
        sys.path.insert(0, os.getcwd())
        # Python would trust its cached bytecode after an edit within the same second.
        sys.dont_write_bytecode = True
        with self._blamed():
            self.function = getattr(import_module(match["module"]), match["name"])

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:  # The user's code may raise anything.
            traceback.print_exc()
            raise TokenmillError(
                f"{self.name} raised {type(error).__name__}: {error}. This job's log has the "
                "traceback. Mend it, and run again."
            ) from None

    def __call__(self, items: list[Any]) -> Any:
        with self._blamed():
            return self.function(list(items))
