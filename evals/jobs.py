"""The jobs, and the small project that they are about. A seed decides every name and value."""

import random
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

SERVICES = "billing search mailer gateway catalog orders ledger uploads reports checkout tracking invoices"
TEAMS = "falcon otter maple cobalt harbor juniper walrus saffron tundra pelican quartz bramble"
SMALL_WINDOW = 1536


@dataclass(frozen=True)
class Seen:
    """What a run did. `answers` has the answer to each prompt."""

    answers: list[str]
    children: int = 0
    features: frozenset[str] = frozenset()
    tokens: int = 0
    failure: str = ""


@dataclass(frozen=True)
class Job:
    """The last answer must hold each of `expected` and none of `wrong`. `files` are checked on disk.

    `feature` is what must have happened on the way: a question, background, follow-up or overflow.
    """

    name: str
    prompts: list[str]
    expected: list[str] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    children: int = 1
    feature: str = ""
    may_give_up: bool = False

    def fault(self, seen: Seen, root: Path) -> str:
        """Why the job is not right, or nothing if it is."""
        if seen.failure and not (self.may_give_up and seen.failure == "failed: circling"):
            return seen.failure
        if seen.children < self.children:
            return f"{seen.children} children, not {self.children}"
        if self.feature and self.feature not in seen.features:
            return f"no {self.feature}"
        for path, text in self.files.items():
            if not (root / path).is_file() or (root / path).read_text().strip() != text.strip():
                return f"{path} is not as asked"
        if missing := [word for word in self.expected if not _says(seen.answers[-1], word)]:
            return f"the answer lacks {', '.join(missing)}"
        if extra := [word for word in self.wrong if _says(seen.answers[-1], word)]:
            return f"the answer has {', '.join(extra)}"
        return ""


def _says(answer: str, word: str) -> bool:
    plain = re.sub(r"(?<=\d),(?=\d{3}\b)", "", answer)
    return re.search(rf"(?<![a-z0-9]){re.escape(word)}(?![a-z0-9])", plain, re.IGNORECASE) is not None


class Project:
    def __init__(self, seed: int) -> None:
        self._random = pick = random.Random(seed)
        self.services = names = pick.sample(SERVICES.split(), 6)
        self.owner = dict(zip(names, pick.sample(TEAMS.split(), 6), strict=True))
        self.port = dict(zip(names, map(str, pick.sample(range(3001, 9999), 6)), strict=True))
        self.workers = dict(zip(names, pick.sample(range(11, 49), 6), strict=True))
        self.timeout = dict(zip(names, map(str, pick.sample(range(101, 899), 6)), strict=True))
        self.error = dict(zip(names, (f"E{n}" for n in pick.sample(range(1000, 9999), 6)), strict=True))
        self.release = f"{pick.randint(2, 9)}.{pick.randint(10, 40)}.{pick.randint(1, 9)}"
        self.new_port = str(pick.randint(10001, 19999))
        self.ticket = f"T{pick.randint(10000, 99999)}"
        self.files = {"docs/live.txt": f"The live settings are in config/{names[4]}.toml\n"}
        self.files["docs/office.txt"] = (
            f"Visitors ring the bell. The door code is {pick.randint(100, 999)}.\n"
        )
        for name in names:
            self.files[f"config/{name}.toml"] = (
                f'owner = "{self.owner[name]}"\nport = {self.port[name]}\nworkers = {self.workers[name]}\n'
            )
            self.files[f"src/{name}.py"] = (
                f"def timeout():\n    return {self.timeout[name]}\n\n\n"
                f'def fail():\n    raise RuntimeError("{self.error[name]}")\n'
            )

    def write(self, root: Path) -> None:
        for path, text in self.files.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text(text)

    def minutes(self) -> str:
        """About 450 tokens that nothing asks about."""
        pick = self._random.choice
        lines = (
            f"Team {pick(TEAMS.split())} discussed the {pick(self.services)} service and will meet again."
            for _ in range(34)
        )
        return "Here are some minutes. They need no agent: reply only OK.\n" + "\n".join(lines)

    def jobs(self) -> Iterator[Job]:
        a, b, c, d, e, f = self.services
        owner, port = self.owner, self.port

        def others(values: dict[str, str], *names: str) -> list[str]:
            return [value for name, value in values.items() if name not in names]

        yield Job("look-up", [f"Have an agent read config/{a}.toml. What is the port?"], [port[a]])
        yield Job(
            "code", [f"Ask an agent what the function timeout in src/{b}.py returns."], [self.timeout[b]]
        )
        yield Job(
            "search",
            [f"Have an agent find which file contains the text {self.error[c]}."],
            [f"{c}.py"],
            [f"{name}.py" for name in self.services if name != c],
        )
        yield Job(
            "fan-out-2",
            [f"Which owner is set in config/{a}.toml, and which in config/{d}.toml? Use one agent for each."],
            [owner[a], owner[d]],
            others(owner, a, d),
            children=2,
        )
        yield Job(
            "fan-out-3",
            [
                f"Send three agents, one each to config/{b}.toml, config/{c}.toml and config/{f}.toml, "
                "to read the port. List the three ports."
            ],
            [port[b], port[c], port[f]],
            children=3,
        )
        yield Job(
            "sum",
            [
                f"Have one agent read the number of workers in config/{d}.toml, and another the number in "
                f"config/{e}.toml. What is their sum?"
            ],
            [str(self.workers[d] + self.workers[e])],
            children=2,
        )
        yield Job(
            "chain",
            ["docs/live.txt names a settings file. Use agents to find the port in that settings file."],
            [port[e]],
            others(port, e),
        )
        yield Job(
            "write",
            [f"Have an agent create the file VERSION.txt with the content {self.release}"],
            files={"VERSION.txt": self.release},
        )
        yield Job(
            "edit",
            [f"Have an agent change the port in config/{f}.toml from {port[f]} to {self.new_port}."],
            files={f"config/{f}.toml": self.files[f"config/{f}.toml"].replace(port[f], self.new_port)},
        )
        yield Job(
            "question",
            [
                'Give an agent exactly this job: "Ask your parent which file to read, then report the port '
                f'in that file." When it asks, the file is config/{d}.toml. Tell me the port.'
            ],
            [port[d]],
            others(port, d),
            feature="question",
        )
        yield Job(
            "background",
            [f"Start an agent in the background to read config/{c}.toml. Tell me the owner set there."],
            [owner[c]],
            others(owner, c),
            feature="background",
        )
        yield Job(
            "follow-up",
            [
                f"Have an agent find the port in config/{e}.toml.",
                f"Send that same agent a message: what does the function timeout in src/{e}.py return?",
            ],
            [self.timeout[e]],
            feature="follow-up",
        )
        yield Job("open", ["Which file mentions a door code?"], ["office.txt"])
        names = [Path(path).name for path in self.files]
        yield Job("absent", ["Which file mentions a wifi password?"], wrong=names, may_give_up=True)
        yield Job(
            "overflow",
            [
                f"Remember that our ticket is {self.ticket}. {self.minutes()}",
                self.minutes(),
                self.minutes(),
                f"Have an agent read the port in config/{b}.toml. Tell me that port, and our ticket.",
            ],
            [port[b], self.ticket],
            feature="overflow",
        )
