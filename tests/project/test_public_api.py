"""The public names cannot be taken back. After adding one, run this file to write the list again."""

import importlib.util
import inspect
import pkgutil
import re
from pathlib import Path

import typer

import retinue.integrations
from retinue.cli.app import app

PINNED = Path(__file__).with_name("public_api.txt")
MADE_FOR_YOU = ("Run", "Future", "Chat", "Subscription", "Agent")  # their constructors are not public
MODULES = [
    "retinue",
    "retinue.protocol",
    "retinue.backends",
    "retinue.stores",
    "retinue.testing",
    *(f"retinue.integrations.{each.name}" for each in pkgutil.iter_modules(retinue.integrations.__path__)),
]


def parameters(function):
    try:
        signature = inspect.signature(function)
    except ValueError:  # an exception class with no constructor of its own
        return ""
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(bare)))


def members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("retinue")]
    names = {name for base in ours for name in vars(base) if not name.startswith("_")}
    # Fields that the constructor's signature shows need no line of their own.
    fields = {*getattr(kind, "__struct_fields__", ()), *getattr(kind, "__dataclass_fields__", ())}
    for name in sorted(names if kind.__name__ in MADE_FOR_YOU else names - fields):
        member = getattr(kind, name)
        yield name + (parameters(member) if inspect.isroutine(member) and callable(member) else "")


def surface(modules=MODULES):
    for module in map(importlib.import_module, modules):
        for name in sorted(getattr(module, "__all__", ())):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            is_protocol = getattr(value, "_is_protocol", False)
            has_signature = (inspect.isclass(value) or inspect.isfunction(value)) and not is_protocol
            yield path + (parameters(value) if has_signature and name not in MADE_FOR_YOU else "")
            if inspect.isclass(value):
                yield from (f"{path}.{member}" for member in members(value))
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        yield f"$ retinue {name} " + " ".join("|".join(each.opts) for each in command.params)


def test_the_public_names_and_signatures_are_as_pinned():
    # Ray has no build for the newest Python.
    absent = () if importlib.util.find_spec("ray") else ("retinue.integrations.ray",)
    pinned = [line for line in PINNED.read_text().splitlines() if not line.startswith(absent)]
    assert list(surface(each for each in MODULES if each not in absent)) == pinned


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
