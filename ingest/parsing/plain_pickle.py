"""Load a pickle that holds plain data, without running any of it."""

import io
import pickle
import pickletools
from typing import Any, NoReturn

from flopledger.core.errors import InputError


class _NoClasses(pickle.Unpickler):
    def find_class(self, module_name: str, global_name: str, /) -> NoReturn:
        name = f"{module_name}.{global_name}"[:80]
        raise InputError(f"the pickle asks for {name!r}; only plain data is loaded")


def load_plain(data: bytes) -> Any:
    try:
        # The loader allocates whatever memo index or length a damaged file states.
        for opcode, argument, _ in pickletools.genops(data):
            if opcode.name in ("PUT", "LONG_BINPUT") and int(argument or 0) > len(data):
                raise ValueError("a memo index is out of range")
        return _NoClasses(io.BytesIO(data)).load()
    except InputError:
        raise
    except Exception as error:  # pickle documents no closed set of errors
        raise InputError(f"a damaged or cut-short pickle: {error}") from None
