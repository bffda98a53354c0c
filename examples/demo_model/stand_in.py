"""Rules that stand in for a model in the demo. They know nothing that the conversation does not hold."""

import json
import re
from collections import Counter

from retinue.protocol import ToolCall
from retinue.testing import Scripted


def call(tool, /, **arguments):
    return ToolCall("", tool, json.dumps(arguments))


def parent(prompt, messages):
    """Sends a child to each folder that the prompt names, answers their questions, and adds up."""
    folders = list(dict.fromkeys(re.findall(r"\b(\w+)/", prompt)))
    calls = [made for message in messages for made in message.tool_calls]
    if not calls:
        return [
            call("agent", subagent_type="Explore", description=f"Survey {name}/", prompt=f"Survey {name}/")
            for name in folders
        ]
    heard = "\n".join(message.content for message in messages if message.role == "tool")
    results = [message for message in messages if message.role == "tool"][-len(folders) :]
    reports = {
        found[1]: found for found in re.finditer(r"(?m)^(\w+)/ has (\d+) modules and (\d+) classes.*", heard)
    }
    if len(reports) == len(folders):
        modules, classes = (sum(int(report[n]) for report in reports.values()) for n in (2, 3))
        return "\n".join(
            [*(reports[name][0] for name in folders), f"In all: {modules} modules, {classes} classes."]
        )
    if failed := [result.content for result in results if result.is_error]:
        raise RuntimeError(f"the stand-in has no rule for this: {failed[0]}")
    # A question came back in place of the reports. The ids are in what the tools said.
    answered = [json.loads(made.arguments)["agent-id"] for made in calls if made.name == "task_answer"]
    everyone = list(dict.fromkeys(re.findall(r"Explore-\d+", heard)))
    askers = [name for name in everyone if name not in answered and re.search(f"{name} asks", heard)]
    return [
        *(call("task_answer", **{"agent-id": name, "answer": "Yes, count those too."}) for name in askers),
        *(call("task_wait", **{"agent-id": name}) for name in everyone),
    ]


def child(prompt, messages):
    """Lists the folder, asks what to do about any sub-packages, counts, and reads one docstring."""
    folder = re.search(r"(\w+)/", prompt)[1]
    asked = {made.id: made for message in messages for made in message.tool_calls}
    said = {}
    for message in messages:
        if message.role == "tool":
            if message.is_error:
                raise RuntimeError(f"the stand-in has no rule for this: {message.content}")
            said.setdefault(asked[message.tool_call_id].name, []).extend(message.content.splitlines())

    if "list_files" not in said:
        return [call("list_files", path=folder)]
    packages = [name for name in said["list_files"] if name.endswith("/") and "__pycache__" not in name]
    if packages and "ask_parent" not in said:
        return [call("ask_parent", question=f"{folder}/ has {len(packages)} sub-packages. Do they count?")]
    files = "**/*.py" if packages and "yes" in said["ask_parent"][0].lower() else "./*.py"
    for tool, arguments in (
        ("glob", {"pattern": files}),
        ("grep", {"pattern": r"^class \w+", "glob": files}),
    ):
        next_page = re.search(r"^\[.*offset\D+(\d+)", said[tool][-1]) if tool in said else None
        if tool not in said or next_page:
            return [
                call(tool, path=folder, **arguments, **({"offset": int(next_page[1])} if next_page else {}))
            ]

    modules = [row for row in said["glob"] if row.endswith(".py")]
    classes = Counter(row.partition(":")[0] for row in said["grep"] if ":class " in row)
    counts = f"{folder}/ has {len(modules)} modules and {classes.total()} classes."
    if not classes:
        return counts
    ((fullest, most),) = classes.most_common(1)
    if "read_file" not in said:
        return [call("read_file", path=fullest, limit=1)]
    purpose = said["read_file"][0].partition("\t")[2].strip('"')
    return f'{counts} The most, {most}, are in {fullest}: "{purpose}"'


async def decide(request):
    prompt = next(message.content for message in request.messages if message.role == "user")
    is_child = any(tool.name == "ask_parent" for tool in request.tools)
    return (child if is_child else parent)(prompt, request.messages)


stand_in = Scripted(decide, name="stand-in")
