"""What the sandbox changes about the rules' verdict on a call, and what asks whatever they allow."""

import os
from collections.abc import Collection

from retinue.protocol import ToolCall
from retinue.protocol.chat import arguments_of
from retinue.tools import shell_commands, wording
from retinue.tools.protected import is_protected
from retinue.tools.rules import Folder, Judgement, Rules
from retinue.tools.rules_subjects import command_fits
from retinue.tools.rules_syntax import EDITING
from retinue.tools.sandbox import Shell
from retinue.tools.shell_options import only_reads_within

_ANY_COMMAND = Rules("Bash")
_READ_ANYTHING = ToolCall("", "read_file", '{"path": "."}')


def safeguarded(
    rules: Rules, shell: Shell | None, call: ToolCall, grants: Collection[str], root: Folder
) -> Judgement:
    """Gives the verdict that counts. `shell` is `None` if nothing is known of the tool that runs commands."""
    judgement = rules.judge(call, grants=grants, root=root)
    if (judgement.verdict == "deny" and rules.hides(call.name)) or call.name not in ("bash", *EDITING):
        return judgement
    given, root = arguments_of(call), os.path.realpath(root)
    text, why = given.get("command" if call.name == "bash" else "path"), None
    if not isinstance(text, str) or "\0" in text:  # the tool will refuse it
        return judgement
    if call.name != "bash":
        why = wording.PROTECTED if is_protected(text, root, shell.protected if shell else ()) else None
    elif shell and (shell.waived or is_excluded(shell, text)):
        pass
    elif given.get("outside_sandbox") and (shell is None or shell.is_sandboxed):
        if shell and not shell.may_leave:
            return Judgement("deny")
        why = wording.LEAVES_SANDBOX
    elif shell and not shell.is_sandboxed:
        why = wording.NO_SANDBOX if shell.required or rules.guards_paths() else None
    elif shell and judgement.verdict != "allow" and (shell.auto_allow or _only_reads(text, root, rules)):
        return rules.by_default(_ANY_COMMAND).judge(call, grants=grants, root=root)
    if why is None or judgement.verdict == "deny":
        return judgement
    return Judgement("ask", why=why)


def is_excluded(shell: Shell, line: str) -> bool:
    """Whether every command in the line is excluded. With only one, `docker ps; anything` would be."""
    if not shell.excluded or not (script := shell_commands.parse(line)).plain:
        return False
    return all(
        any(command_fits(each, " ".join(words)) for each in shell.excluded) for words in script.commands
    )


def _only_reads(line: str, root: str, rules: Rules) -> bool:
    if rules.judge(_READ_ANYTHING, root=root).verdict != "allow":  # `cat` may do no more than `read_file`
        return False
    script = shell_commands.parse(line)
    return script.plain and only_reads_within(
        script.commands, root, has_denied_files=rules.guards_paths("read_file")
    )
