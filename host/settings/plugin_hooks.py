"""A plugin's own hooks: its `hooks/hooks.json`, and those that its manifest names or holds."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec

from retinue.catalog.plugins import HookSource, Plugin
from retinue.settings.files import SettingsError, read_object
from retinue.settings.hook_entries import CommandHook, read_hooks


class PluginHook(NamedTuple):
    file: Path
    hook: CommandHook


def read_plugin_hooks(
    plugins: Iterable[Plugin], project: Path, warn: Callable[[str], object]
) -> list[PluginHook]:
    """Unreadable ones draw a warning, since a plugin's other parts load without them."""
    found = []
    for plugin in plugins:
        for source in plugin.hooks:
            remarks: list[str] = []
            try:
                hooks = read_hooks(_written(source), project, remarks.append, plugin.folder)
                found += [PluginHook(source.file, hook) for hook in hooks]
            except ValueError as error:
                cause = error if isinstance(error, SettingsError) else f"{source.file}: {error}"
                warn(f"{cause}. These hooks do not run.")
            for remark in remarks:
                warn(f"{source.file}: {remark}.")
    return found


def _written(source: HookSource) -> object:
    if not os.path.lexists(source.file):
        raise ValueError("there is no such file")
    document = msgspec.json.decode(source.inline) if source.inline else read_object(source.file)
    if not isinstance(document, dict):
        return document
    # The events stand under `hooks`, or else by themselves.
    return document.get("hooks", {key: value for key, value in document.items() if key != "description"})
