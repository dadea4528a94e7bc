"""The import hook that serves table.py, with a DeprecationWarning for each old name that is used."""

import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_PREFIX = "gputop_llm."


def _new_place(module: str, name: str) -> tuple[str, str] | None:
    """The module that has an old name now, and what it is called there."""
    from gputop_llm.old_imports.table import MODULES, NAMES

    old = module.removeprefix(_PREFIX)
    target = NAMES.get(old, {}).get(name) or MODULES.get(old)
    if target is None:
        return None
    home, _, new_name = target.partition(":")
    return _PREFIX + home, new_name or name


def _is_submodule(module: str, name: str) -> bool:
    """`from package import submodule` asks for an attribute first, which is no reason to load the table."""
    folders = vars(sys.modules[module]).get("__path__") if module in sys.modules else None
    return bool(folders and PathFinder.find_spec(f"{module}.{name}", folders))


def _old_attribute(module: str, name: str) -> object:
    place = None if name.startswith("__") or _is_submodule(module, name) else _new_place(module, name)
    if place is None:
        raise AttributeError(f"module '{module}' has no attribute '{name}'")
    value = getattr(importlib.import_module(place[0]), place[1])
    advice = "Only the names in gputop_llm.__all__ are an interface; see docs/library.md."
    warnings.warn(f"{module}.{name} has moved. {advice}", DeprecationWarning, stacklevel=3)
    return value


class _MovedModule(ModuleType):
    """Stands in for a module that is gone. Reading or setting a name reaches its new place."""

    def __getattr__(self, name: str) -> object:
        if name == "__all__":
            return [name for name in dir(self) if not name.startswith("_")]
        return _old_attribute(self.__name__, name)

    def __setattr__(self, name: str, value: object) -> None:
        place = None if name.startswith("__") else _new_place(self.__name__, name)
        if place is None:
            super().__setattr__(name, value)
        else:
            setattr(importlib.import_module(place[0]), place[1], value)

    def __dir__(self) -> list[str]:
        from gputop_llm.old_imports.table import MODULES, NAMES

        old = self.__name__.removeprefix(_PREFIX)
        return sorted({*NAMES.get(old, ()), *dir(importlib.import_module(_PREFIX + MODULES[old]))})


class _MovedLoader:
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _MovedModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


class _LoaderWithOldNames(SourceFileLoader):
    """For a module that is still there, but may have lost some names."""

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = ModuleType(spec.name)
        vars(module)["__getattr__"] = lambda name: _old_attribute(spec.name, name)
        return module


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith(_PREFIX) or name.startswith(f"{_PREFIX}old_imports"):
            return None
        for finder in sys.meta_path:
            spec = (
                None
                if finder is self or not hasattr(finder, "find_spec")
                else finder.find_spec(name, path, target)
            )
            if spec is not None:
                if type(spec.loader) is SourceFileLoader:
                    spec.loader = _LoaderWithOldNames(name, spec.loader.path)
                return spec
        from gputop_llm.old_imports.table import MODULES

        return ModuleSpec(name, _MovedLoader()) if name.removeprefix(_PREFIX) in MODULES else None  # type: ignore[arg-type]


def install() -> None:
    sys.meta_path.insert(0, _Finder())
