"""Lets this package answer to the names `transformer_engine` and `flash_attn`.

`path/` holds a module and the metadata of each name. Only `python -m transformer_engine_rocm run`
puts that folder on the import path, so installing this package shadows neither.
"""

import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from ..common._upstream import absence

PATH = Path(__file__).parent / "path"


def stand_in(alias: str, package: str) -> None:
    """Gives the module `alias` the attributes and the submodules of `package`.

    It stays a module of its own, so that it can state the version of the interface.
    """
    module, real = sys.modules[alias], importlib.import_module(package)
    vars(module).update(
        __path__=[],
        __all__=real.__all__,
        __getattr__=lambda name: getattr(real, name),
        __dir__=lambda: dir(real),
    )
    importer = _SubmoduleImporter(alias, package)
    importer.share_imported()
    # Ahead of the path finder, which would run a submodule's file again under the other name.
    sys.meta_path.insert(0, importer)


class _SubmoduleImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, alias: str, package: str) -> None:
        self._alias = f"{alias}."
        self._package = f"{package}."

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not fullname.startswith(self._alias):
            return None
        if importlib.util.find_spec(self._real(fullname)):
            return ModuleSpec(fullname, self)
        # An import gets the reason. `importlib.util.find_spec` only asks, and must get None.
        if sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            message = f"No module named {fullname!r}: {absence('it')}"
            raise ModuleNotFoundError(message, name=fullname)
        return None

    def exec_module(self, module: ModuleType) -> None:
        importlib.import_module(self._real(module.__name__))
        self.share_imported()

    def share_imported(self) -> None:
        """Lists what is already imported under the alias too.

        Importing such a module again would rebind it in its parent, and `pytorch.attention` has to
        stay the function.
        """
        for name, module in list(sys.modules.items()):
            if name.startswith(self._package):
                sys.modules[self._alias + name.removeprefix(self._package)] = module

    def _real(self, name: str) -> str:
        return self._package + name.removeprefix(self._alias)
