"""How the package answers a program that was written for the libraries that it replaces."""

import dis
import sys
from functools import partial
from typing import NoReturn

# True once the program has imported us as `transformer_engine`. Where our behaviour differs from
# upstream's without an error, it then gets upstream's.
is_expected = False

_IMPORT_FROM = dis.opmap["IMPORT_FROM"]


def absence(name: str) -> str:
    return (
        f"transformer_engine_rocm does not provide {name}. See 'What is missing' in its "
        "docs/migration.md."
    )


def explain_absent_names(package: str) -> None:
    """Has the package's public modules point to the docs when asked for a name that they lack."""
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(f"{package}.") and "._" not in name:
            vars(module)["__getattr__"] = partial(_refuse, name)


def _refuse(module: str, name: str) -> NoReturn:
    message = absence(f"{module.partition('.')[2]}.{name}")
    # `from module import name` would put its own words in place of an AttributeError's.
    caller = sys._getframe(1)
    is_import = caller.f_code.co_code[caller.f_lasti] == _IMPORT_FROM
    if is_import and f"{module}.{name}" not in sys.modules:  # As a half-imported submodule is.
        raise ImportError(f"cannot import name {name!r}: {message}", name=module)
    raise AttributeError(f"module {module!r} has no attribute {name!r}: {message}")
