"""Commands in the real sandbox. `make test-sandbox` runs these as root and as an ordinary user."""

import asyncio
import contextlib
import json
import os
import shlex
import shutil
import socket
import sqlite3
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from retinue import Host, Policy, Sandbox, Workspace
from retinue.processes.launcher import launcher
from retinue.stores import FileStore
from retinue.workspace import limits

from support.projects import Cast, agent, play, project, tool, write
from support.stores import eventually, program
from support.tool_calls import call, commit, fails, git, new_worktree, put, repository, succeeds, written

pytestmark = pytest.mark.sandbox
paths = pytest.mark.guarantee("sandbox.paths")
outside = pytest.mark.guarantee("sandbox.outside")

SECRET = "the-planted-secret-0123456789"
PYTHON = shlex.quote(sys.executable)
COMMIT = "git -c user.name=T -c user.email=t@example.com commit"


@pytest.fixture
def root(tmp_path):
    assert launcher(), "These tests need bubblewrap, and the right to make namespaces."
    return repository(tmp_path / "my [project]", {"a.txt": "a\n", "src/b.py": "b = 1\n"})


def shell(root, *deny, **options):
    return Policy(Workspace(root, **options), allow=["Bash", "Write"], deny=deny)


async def printed(provider, command, **more):
    return (await call(provider, "bash", command=command, **more)).content


def bash(command, **more):
    return tool("bash", command=command, **more)


def settings(root, **document):
    put(root, {".claude/settings.json": json.dumps(document)})


def is_sleeping(seconds):
    return any(each.info["cmdline"] == ["sleep", str(seconds)] for each in psutil.process_iter(["cmdline"]))


class Person:
    def __init__(self, reply="once"):
        self.asked, self._reply = [], reply

    async def prompt(self, request):
        self.asked.append(json.loads(request.arguments).get("command", request.tool))
        return self._reply


@paths
@pytest.mark.parametrize("is_committed", [False, True])
async def test_an_allowed_command_cannot_show_a_denied_file(root, is_committed):
    (commit if is_committed else put)(root, {".env": SECRET})
    cast = Cast(bash("git diff --no-index /dev/null .env"), bash("git diff"), bash("cat .env"))
    await play(cast, root, allow=["Bash(git diff:*)"], deny=["Read(./.env)"])
    assert SECRET not in repr(cast.results()) and "It hides" in cast.results()[0].content


@paths
@pytest.mark.parametrize(
    ("rule", "name"),
    [
        ("Read(secrets/**)", "app/secrets/x"),
        ("Read(*.pem)", "node_modules/a/b/KEY.PEM"),
        ("Read(./app/[id]/key)", "app/[id]/key"),
        ("Read(~/notes/*.md)", "{home}/notes/a.md"),
        ("Read(//**/.env)", "{home}/other/.env"),
        ("Read(./nothing)", "{home}/.ssh/id_ed25519"),
        ("Read(./nothing)", "{home}/.netrc"),
        ("Read(./nothing)", "{home}/.retinue/sessions/a/b"),
    ],
)
async def test_what_is_denied_or_a_credential_is_hidden_once_it_exists(root, rule, name):
    file, provider = root / name.format(home=Path.home()), shell(root, rule)
    await succeeds(provider, "bash", command="true")
    put(file.parent, {file.name: SECRET})
    (root / "link").symlink_to(file)
    command = f"cat {shlex.quote(str(file))} link; echo; cat a.txt"
    assert SECRET in await printed(Workspace(root, sandbox=False), command)
    text = await printed(provider, command)
    assert SECRET not in text and "\na\n" in f"{text}\n" and file.read_text() == SECRET


@pytest.mark.parametrize(
    ("variable", "place", "name"),
    [
        ("CLAUDE_CONFIG_DIR", "", ".credentials.json"),
        ("XDG_CONFIG_HOME", "", "gh/hosts.yml"),
        ("DOCKER_CONFIG", "", "config.json"),
        ("PGPASSFILE", "passwords", "passwords"),
    ],
)
async def test_a_credential_that_a_variable_has_moved_is_hidden(root, monkeypatch, variable, place, name):
    folder = Path.home() / "elsewhere"
    put(folder, {name: SECRET})
    monkeypatch.setenv(variable, str(folder / place))
    command = f"cat {shlex.quote(str(folder / name))}"
    assert SECRET in await printed(Workspace(root, sandbox=False), command)
    assert SECRET not in await printed(shell(root, "Read(./nothing)"), command)


@pytest.mark.parametrize("place", ["/dev/null", "/tmp", "{root}", "{home}"])
async def test_a_variable_cannot_hide_what_every_command_needs(root, monkeypatch, place):
    monkeypatch.setenv("DOCKER_CONFIG", place.format(root=root, home=Path.home()))
    command = "ls ~ > /dev/null && mktemp > /dev/null && cat a.txt"
    assert await succeeds(shell(root, "Read(./nothing)"), "bash", command=command) == "a"


@paths
@pytest.mark.parametrize("name", ["src/.env", "node_modules/a/b/.env", "node_modules/a/b/new/.env"])
async def test_a_folder_that_was_listed_before_is_listed_again_when_it_changes(root, monkeypatch, name):
    put(root, {"node_modules/a/b/c.js": ""})
    monkeypatch.setattr("retinue.workspace.sandbox.survey._SETTLED_NANOSECONDS", 0)
    provider = shell(root, "Read(.env)")
    await succeeds(provider, "bash", command="true")
    put(root, {name: SECRET})
    assert SECRET not in await printed(provider, f"cat {name}")


@paths
@pytest.mark.parametrize(
    "command",
    ["mv app moved", "chmod 311 app", "ln app/.env linked", "ln -sf ../../app/.env .git/info/exclude"],
)
async def test_one_command_cannot_uncover_a_file_for_the_next(root, command):
    put(root, {"app/.env": SECRET})
    provider = shell(root, "Read(./app/.e*)")
    await call(provider, "bash", command=command)
    assert SECRET not in await printed(provider, "cat app/.env moved/.env linked .git/info/exclude")
    (root / "app").chmod(0o755)


@paths
@pytest.mark.parametrize("place", ["talk.log", "../talk.log"])
async def test_retinues_own_state_is_hidden(root, place):
    put(root, {".claude/settings.local.json": json.dumps({"comment": SECRET})})
    cast = Cast(bash(f"cat {place} .claude/settings.local.json; echo {place[::-1]} > {place}"))
    await play(cast, root, allow=["Bash"], session=root / place)
    assert '"v"' not in cast.results()[0].content and SECRET not in cast.results()[0].content
    assert (root / place).read_text().startswith("{")


@paths
async def test_a_store_is_hidden(root, tmp_path):
    cast = Cast(bash("grep -rla 'planted.secret' .. | wc -l"))
    async with Host(cast, root=root, store=FileStore(tmp_path / "state"), allow=["Bash"]) as host:
        await host.run(f"{SECRET}\ngo").result
    assert "0" in cast.results()[0].content.splitlines()
    assert any(
        SECRET.encode() in file.read_bytes() for file in (tmp_path / "state").iterdir() if file.is_file()
    )


async def test_the_applications_own_database_keeps_its_lock(root):
    with contextlib.closing(sqlite3.connect(root / "app.db")) as database:
        database.executescript("CREATE TABLE a (b); BEGIN EXCLUSIVE")
        probe = "import sqlite3; sqlite3.connect('app.db', timeout=0).execute('BEGIN EXCLUSIVE')"
        await play(cast := Cast(bash(f'{PYTHON} -c "{probe}"')), root, allow=["Bash"])
    assert "database is locked" in cast.results()[0].content


@paths
async def test_the_token_that_ci_leaves_in_gits_configuration_is_hidden(root, tmp_path):
    put(tmp_path, {"included": f"[http]\nextraheader = AUTHORIZATION: basic {SECRET}\n"})
    git(root, "config", "include.path", str(tmp_path / "included"))
    git(root, "remote", "add", "origin", f"https://me:{SECRET}@example.com/a")
    text = await succeeds(Workspace(root), "bash", command="git config --list; cat .git/config")
    assert "https://example.com/a" in text and SECRET not in text
    await fails(Workspace(root), "read_file", path=".git/config")


@paths
async def test_it_writes_only_in_the_root_and_a_temporary_folder_of_its_own(root, tmp_path):
    provider = shell(root)
    text = await fails(provider, "bash", command="echo x > made; echo x > ../made || echo x > ~/made")
    assert (
        (root / "made").exists() and not (tmp_path / "made").exists() and not (Path.home() / "made").exists()
    )
    assert "only in the working folder" in text and "outside_sandbox=true" in text
    scratch = await succeeds(provider, "bash", command="mktemp")
    assert not os.path.exists(scratch) and await fails(provider, "bash", command=f"ls {scratch}")
    await succeeds(shell(root, sandbox=Sandbox(writable=[tmp_path])), "bash", command="echo x > ../made")
    assert (tmp_path / "made").exists()


GUARDED = [".mcp.json", ".claude/agents/a.md", ".husky/pre-commit", "src/.envrc", ".git/hooks/pre-commit"]


@paths
@pytest.mark.guarantee("permit.protected")
@pytest.mark.parametrize("exists", [True, False])
async def test_it_neither_changes_nor_makes_what_is_protected_or_denied(root, exists):
    names = [*GUARDED, "src/a.lock", "vendor/lib/x", "node_modules/a/.envrc", "new/.env"]
    put(root, dict.fromkeys(names if exists else [], "old"))
    before = (root / ".git/config").read_text()
    command = "; ".join(
        f"mkdir -p $(dirname {n}); echo new > {n}; echo new > x; mv x {n}" for n in [*names, ".git/config"]
    )
    text = await printed(
        shell(root, "Edit(*.lock)", "Edit(./vendor/**)", "Read(./new/.env)"), f"{command}; mv .git .old"
    )
    left = [(root / name).read_text() for name in names if (root / name).exists()]
    assert left == ["old"] * (len(names) if exists else 0) and (root / ".git/config").read_text() == before
    assert "never to denied or protected" in text


@paths
@pytest.mark.parametrize(
    "command",
    [
        "ln -s a.txt .envrc; ln a.txt .envrc; mkfifo .envrc; mkdir .envrc; cp a.txt .ENVRC",
        "ln -s .envrc link; echo new > link; ln -s . here; echo new > here/src/../.envrc; rm link here",
        "exec 3< .; echo new > /dev/fd/3/.envrc; echo new > /proc/self/cwd/.envrc",
        "mkdir d; echo new > d/key; mv d app; ln -s d app; rm -r d",
        "mkdir -p d/hooks; echo new > d/hooks/pre-commit; mv d src/.git; rm -r d; echo gitdir: x > src/.git",
        f"{PYTHON} -c 'import socket; socket.socket(socket.AF_UNIX).bind(\".envrc\")'",
        "unshare -Urm sh -c 'mount --bind .git /mnt; echo new > /mnt/commondir'",
    ],
)
async def test_no_other_way_of_making_a_file_gets_round_that(root, command):
    before = set(root.rglob("*"))
    await call(shell(root, "Edit(./app/key)"), "bash", command=command)
    assert set(root.rglob("*")) == before


@paths
async def test_a_path_that_changes_while_it_is_checked_is_not_written(root):
    """It tries until it has met both names, since the two threads may keep step for a while."""
    code = """
        import ctypes, os, threading
        name, libc = ctypes.create_string_buffer(b"_envrc"), ctypes.CDLL(None)
        def flip():
            while True:
                name[0] = b"." if name[0] == b"_" else b"_"
        threading.Thread(target=flip, daemon=True).start()
        refused = []
        while len(refused) < 60 or (len(set(refused)) < 2 and len(refused) < 3000):
            refused.append(libc.open(name, os.O_CREAT | os.O_WRONLY, 0o644) < 0)
        print(len(set(refused)))
    """
    put(root, {"flip.py": textwrap.dedent(code)})
    assert await succeeds(Workspace(root), "bash", command=f"{PYTHON} flip.py") == "2"
    assert (root / "_envrc").exists() and not (root / ".envrc").exists()


@paths
def test_nothing_protected_is_made_when_retinue_is_killed(root):
    code = """
        import asyncio, json
        from retinue import Workspace
        from retinue.protocol import ToolCall
        command = "trap 'echo > .mcp.json; echo > over; exit' TERM; echo > .envrc; sleep 987653 & wait"
        call = ToolCall("1", "bash", json.dumps({"command": f"exec 2> /dev/null; {command}"}))
        asyncio.run(Workspace(sys.argv[1]).execute_tool_calls([call]))
    """
    with program(code, root):
        eventually(lambda: is_sleeping(987653))
    eventually((root / "over").exists)
    assert not (root / ".mcp.json").exists() and not (root / ".envrc").exists()


async def test_commands_that_overlap_each_keep_their_own_terms(root):
    command = "mkfifo {0}.pipe; echo > {0}.pipe & for n in 0 1 2; do echo > $n.{0}; done; cat {0}.pipe"
    await asyncio.gather(
        *(call(shell(root, f"Edit({n}.*)"), "bash", command=command.format(f"by{n}")) for n in range(3))
    )
    made = {path.name for path in root.glob("?.by?")}
    assert made == {f"{n}.by{by}" for n in range(3) for by in range(3) if n != by}


FILE_WORK = """
    umask 027; mkdir -p d/e/; echo a > d/f; echo b >> d/f; sed -i s/a/c/ d/f; ln d/f d/g; ln -s f d/h
    echo d >> d/h; ln -s "$PWD/d/new" d/far; echo e > d/far
    ln -s loop loop; echo > loop; echo > d
    mkdir d; rmdir d; rm d/none; mv d/e/ d/i/; mv -n d/f d/new; (set -C; echo > d/f); touch ''
    echo f > /dev/stdout; echo g > /dev/stderr; echo h | tee >(cat > d/j) > /dev/null; wait $!
    mkfifo d/p; echo i > d/p & cat d/p; wait; (cd d; echo j > ../../../../../../../../.."$PWD/k")
    printf '#!/bin/sh\\necho k' > d/x; chmod +x d/x; d/x; chmod 400 d/x
    tar c d | tar x -C $(mktemp -dp .); touch d/$'\\xff'
    script -qc 'echo l > /dev/tty' /dev/null; PYTHON -c "if 1:
        import os, tempfile
        os.truncate('d/j', 1); tempfile.TemporaryFile(dir='d').write(b'm')
        file = os.open('d', os.O_TMPFILE | os.O_WRONLY)
        print(os.get_blocking(file), os.get_inheritable(file))
        os.link(f'/proc/self/fd/{file}', 'l', dst_dir_fd=os.open('d', 0))"
    find d -printf '%p %M %n %s\\n' | sort; cat d/f d/new d/k; rm -r d loop
""".replace("PYTHON", PYTHON)


async def test_files_behave_as_they_do_outside(root):
    inside, outside = [await printed(Workspace(root, sandbox=each), FILE_WORK) for each in (True, False)]
    assert inside.splitlines() == outside.splitlines() and "d/g -rw-r----- 2 6" in inside


async def test_a_folder_can_be_moved_or_removed_where_that_lifts_no_guard(root):
    put(root, {"src/.envrc": "old", "src/.env": SECRET, "node_modules/a/.vscode/b": ""})
    provider = shell(root, "Read(.env)")
    await succeeds(provider, "bash", command="mv src lib && mv node_modules/{a,b} && rm -r node_modules")
    assert SECRET not in await printed(provider, "cat lib/.env; echo new > lib/.envrc")
    assert (root / "lib/.envrc").read_text() == "old"


@pytest.mark.guarantee("permit.protected")
async def test_links_and_gits_own_settings_lead_to_no_unguarded_hook(root):
    put(root, {"config/claude/a.md": "old", "scripts/check": "old", "tools/hooks/pre-push": "old"})
    (root / ".claude").symlink_to("config/claude")
    (root / ".git/hooks/pre-commit").symlink_to("../../scripts/check")
    git(root, "config", "core.hooksPath", "tools/hooks")
    files = ["config/claude/a.md", "scripts/check", "tools/hooks/pre-push"]
    await call(shell(root), "bash", command=f"echo new | tee {' '.join(files)} .git/commondir; rm .claude")
    assert [(root / name).read_text() for name in files] == ["old"] * 3
    assert (root / ".claude").is_symlink() and not (root / ".git/commondir").exists()


@pytest.mark.guarantee("permit.protected")
async def test_a_new_repository_stays_unless_it_would_run_a_program(root):
    command = "git init -q odd; git -C odd config core.fsmonitor ./x; echo x > odd/.git/hooks/pre-commit"
    command += "; git clone -q . plain && git init -q gone && rm -r gone"
    await succeeds(shell(root), "bash", command=command)
    assert git(root / "plain", "remote") == "origin" and "fsmonitor" not in git(root / "odd", "config", "-l")
    assert not (root / "odd/.git/hooks/pre-commit").exists()


async def test_what_was_approved_saved_or_checked_out_while_a_command_ran_stays(root):
    put(root, {".envrc": "old"})
    provider = Policy(Workspace(root), allow=["Bash"], on_permission=Person().prompt)
    command = "echo > began; until [ -e over ]; do sleep 0.01; done"
    command += "; echo x | tee .envrc .mcp.json; rm -rf .claude; :"
    running = asyncio.create_task(succeeds(provider, "bash", command=command))
    await written(root / "began")
    await succeeds(provider, "write_file", path=".claude/agents/a.md", content="approved")
    put(root, {"draft": "saved", ".mcp.json": "made"})
    (root / "draft").replace(root / ".envrc")
    worktree = await new_worktree(root, "child")
    put(root, {"over": ""})
    names = (".claude/agents/a.md", ".envrc", ".mcp.json")
    assert await running and git(worktree.path, "status", "--porcelain") == ""
    assert [(root / name).read_text() for name in names] == ["approved", "saved", "made"]


@paths
async def test_it_reaches_no_server_outside_unless_the_network_is_opened(root, monkeypatch):
    monkeypatch.chdir(root)
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as local:
        local.bind(str(Path.home() / "s"))
        local.listen()
        connect = f"{PYTHON} -c 'import socket, sys; socket.socket(%d).connect(eval(sys.argv[1]))' \"%r\""
        by_tcp = connect % (socket.AF_INET, tcp.getsockname())
        by_file = connect % (socket.AF_UNIX, local.getsockname())
        assert "no network" in await fails(Workspace(root), "bash", command=by_tcp)
        await fails(Workspace(root), "bash", command=by_file)
        await succeeds(Workspace(root, sandbox=Sandbox(network=True)), "bash", command=by_tcp)
        await succeeds(Workspace(root, sandbox=False), "bash", command=by_file)


@paths
async def test_it_sees_no_other_process_and_leaves_none(root):
    await fails(Workspace(root), "bash", command=f"cat /proc/{os.getpid()}/environ")
    command = "setsid env -i sleep 987654 & until [ $(cat /proc/$!/comm) = sleep ]; do :; done"
    await succeeds(Workspace(root), "bash", command=command)
    assert not is_sleeping(987654)


@pytest.mark.guarantee("store.no-orphans")
def test_it_ends_when_retinue_is_killed(root):
    code = """
        import asyncio
        from retinue import Workspace
        from retinue.protocol import ToolCall
        call = ToolCall("1", "bash", '{"command": "setsid env -i sleep 987655 & wait"}')
        asyncio.run(Workspace(sys.argv[1]).execute_tool_calls([call]))
    """
    with program(code, root):
        eventually(lambda: is_sleeping(987655))
    eventually(lambda: not is_sleeping(987655))


async def test_a_stopped_command_can_still_clear_up(root):
    command = "trap 'echo > cleared; exit' TERM; echo > began; sleep 100 & wait"
    running = asyncio.create_task(call(Workspace(root), "bash", command=command))
    await written(root / "began")
    running.cancel()
    await asyncio.wait([running])
    assert (root / "cleared").exists()


@paths
async def test_a_git_file_cannot_make_another_folder_writable(root, tmp_path):
    put(tmp_path, {"archive/.git": f"gitdir: {root}/.git"})
    await fails(Workspace(tmp_path / "archive"), "bash", command=f"touch {shlex.quote(str(root))}/.git/x")


@paths
async def test_no_link_widens_the_sandbox(root, tmp_path):
    (root / ".vscode").symlink_to("/")
    workspace = Workspace(root, sandbox=Sandbox(writable=[root / "out"]))
    await succeeds(workspace, "bash", command="ln -s .. out")
    await fails(workspace, "bash", command=f"touch out/made || ls /proc/{os.getpid()}")
    assert not (tmp_path / "made").exists()


async def test_a_tree_too_large_to_search_runs_nothing(root, monkeypatch):
    monkeypatch.setattr(limits, "SURVEYED_FOLDERS", 1)
    assert "too many" in await fails(Workspace(root), "bash", command="touch made")
    assert not (root / "made").exists()


@pytest.mark.parametrize("runner", ["pytest", "npm", "make"])
async def test_ordinary_work_just_works(root, runner):
    if runner != "pytest" and not shutil.which(runner):
        pytest.skip(f"{runner} is not installed")
    test = "import socket\ndef test(tmp_path):\n    s = socket.create_server(('127.0.0.1', 0))\n"
    test += "    socket.create_connection(s.getsockname())\n    (tmp_path / 'a').touch()\n"
    package = json.dumps({"scripts": {"test": "node -e \"console.log('1 passed')\""}})
    put(root, {"test_a.py": test, "package.json": package, "Makefile": "test:\n\techo 1 passed | tee out\n"})
    put(Path.home(), {".npmrc": f"//registry.example.com/:_authToken={SECRET}\n"})
    command = f"{PYTHON} -m pytest -q test_a.py" if runner == "pytest" else f"{runner} test"
    text = await succeeds(shell(root), "bash", command=command)
    assert "1 passed" in text and "sandbox" not in text.replace(sys.prefix, "")


@pytest.mark.parametrize("place", ["top", "subfolder", "worktree"])
async def test_git_commits_all_but_what_is_hidden(root, place):
    commit(root, {"src/.env.example": SECRET, "src/secrets/key": SECRET, "src/.husky/hook": "x"})
    top = Path((await new_worktree(root, "child")).root) if place == "worktree" else root
    put(top, {"src/.env.local": SECRET})
    provider = shell(top / "src" if place == "subfolder" else top, "Read(.env.*)", "Read(secrets/**)")
    command = f"echo new > made && git add -A && {COMMIT} -qm New"
    await succeeds(provider, "bash", command=command)
    assert Path(git(top, "show", "--name-only", "--format=")).name == "made"
    assert git(top, "status", "--porcelain") == "?? src/.env.local"
    assert SECRET not in await printed(provider, "git log -p; git diff")


@paths
@pytest.mark.parametrize("place", ["top", "worktree"])
async def test_git_shows_no_stored_version_of_a_denied_file(root, place):
    commit(root, {".env": f"{SECRET} 1", "old/.env": f"{SECRET} 2", "src/.env": "a\n"})
    git(root, "rm", "-r", "old")
    commit(root, {".env": f"{SECRET} 3"})
    git(root, "gc", "-q")
    top = Path((await new_worktree(root, "child")).root) if place == "worktree" else root
    provider = shell(top, "Read(.env)")
    showing = ["show HEAD:.env", "show :.env", "log -p --text", "log -p", "grep planted HEAD~1", "blame .env"]
    showing += ["diff -a --no-index /dev/null .env", "diff -a HEAD~2", "archive HEAD", "log -L1,1:.env"]
    command = "; ".join(f"git {each}" for each in showing)
    assert int(await printed(Workspace(top, sandbox=False), f"({command}) | grep -ac planted")) > 10
    assert (await printed(provider, f"({command}) 2>&1 | grep -ac planted")).startswith("0\n")

    commit(top, {".env": f"{SECRET} 4"})
    assert "hides this file" in await succeeds(provider, "bash", command="git show HEAD:.env")
    assert await succeeds(provider, "bash", command="git gc -q; git diff; git show HEAD:a.txt") == "a"
    assert git(top, "show", "HEAD:.env") == f"{SECRET} 4" and "hidden" not in git(top, "for-each-ref")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can work in another user's checkout")
async def test_root_commits_no_deletion_of_a_hidden_folder_in_a_lent_checkout(root):
    commit(root, {"secrets/key": SECRET})
    put(Path.home(), {".gitconfig": "[safe]\ndirectory = *\n"})
    for path in (root, *root.rglob("*")):
        os.chown(path, 1234, 1234)
    command = f"echo new > made && git add -A && {COMMIT} -qm New && git show --name-only --format="
    assert await succeeds(shell(root, "Read(secrets/**)"), "bash", command=command) == "made"


@pytest.mark.parametrize("undo", ["git reset --hard", "git checkout -- .", "git stash"])
async def test_git_undoes_a_change_beside_a_hidden_file(root, undo):
    commit(root, {".env.example": SECRET, "secrets/a/key": SECRET})
    provider = shell(root, "Read(.env.*)", "Read(secrets/**)")
    assert SECRET not in await succeeds(
        provider, "bash", command=f"cat secrets/a/key; echo new > a.txt; {undo}"
    )
    assert (root / "secrets/a/key").read_text() == SECRET and not git(root, "status", "--porcelain")
    assert (root / "a.txt").read_text() == "a\n" and (root / ".env.example").read_text() == SECRET


@paths
async def test_it_holds_for_a_grandchild_in_a_worktree_with_nothing_configured(root):
    commit(root, {".gitignore": ".env\n", ".worktreeinclude": ".env\n"})
    put(root, {".env": SECRET})
    main = shlex.quote(str(root))
    work = f"cat .env {main}/.env; touch {main}/stray; echo x > {main}/.git/HEAD"
    work += "; echo x > $(git rev-parse --git-dir)/commondir; echo x > .git"
    work += f"; touch made; git add -A; {COMMIT} -m Mine"
    cast = Cast(
        agent("a"), bash("cat ~/.retinue/worktrees/*/*/.env"), a=[agent("b", "apart")], b=[bash(work)]
    )
    await play(cast, project(root, apart="isolation: worktree"), allow=["Bash"], deny=["Read(./.env)"])
    assert SECRET not in repr([cast.results(), cast.results("b")]) and not (root / "stray").exists()
    assert git(root, "log", "--all", "--format=%s", "--", "made") == "Mine"
    assert git(root, "branch", "--show-current") == "main"


async def test_a_worktree_still_finds_the_projects_packages_where_its_siblings_are_hidden(root):
    put(root, {"node_modules/a.js": "found"})
    provider = shell((await new_worktree(root, "child")).root, "Read(./.env)")
    assert await succeeds(provider, "bash", command="cat ../node_modules/a.js") == "found"


@outside
async def test_retinue_does_not_run_a_git_that_a_command_put_on_the_path(root, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{root}/bin:{os.environ['PATH']}")
    plant = f"mkdir bin; printf '#!/bin/sh\\ntouch {tmp_path}/ran' > bin/git; chmod +x bin/git"
    await play(Cast(bash(plant), tool("glob", pattern="*")), root, allow=["Bash"])
    assert (root / "bin/git").exists() and not (tmp_path / "ran").exists()


@outside
async def test_leaving_takes_a_persons_approval_each_time(root, tmp_path):
    person, calls = Person("always"), [bash(f"touch ../{name}", outside_sandbox=True) for name in "aab"]
    await play(Cast(*calls), root, allow=["*"], on_permission=person.prompt)
    assert len(person.asked) == 3 and (tmp_path / "b").exists()

    cast = Cast(bash("touch ../c", outside_sandbox=True), bash("touch ../c", outside_sandbox="true"))
    result = await play(cast, root, allow=["*", "Bash(touch ../c)"])
    assert len(result.denials) == 2 and "--allow" not in cast.results()[0].content
    await fails(Workspace(root), "bash", command="touch ../c", outside_sandbox=True)
    assert not (tmp_path / "c").exists()


@outside
@pytest.mark.parametrize("trust", [True, False])
async def test_only_trusted_settings_exclude_a_command(root, tmp_path, trust):
    settings(root, sandbox={"excludedCommands": ["touch"], "allowUnsandboxedCommands": False})
    person = Person()
    cast = Cast(bash("touch ../a"), bash("touch x; mkdir ../b"), bash("mkdir ../c", outside_sandbox=True))
    await play(cast, root, allow=["Bash"], trust=trust, on_permission=person.prompt)
    assert [(tmp_path / name).exists() for name in "abc"] == [trust, False, False] and not person.asked


@pytest.mark.parametrize("trust", [True, False])
async def test_the_settings_sandbox_block_widens_only_once_trusted(root, tmp_path, trust):
    put(tmp_path, {"out/old": "", "my [project]/private": SECRET})
    files = {"allowWrite": ["../out"], "denyRead": ["./private"]}
    settings(root, sandbox={"enabled": True, "filesystem": files}, permissions={"ask": ["Bash(rm:*)"]})
    person, cast = Person(), Cast(bash("cat private > seen; touch ../out/new"), bash("rm a.txt"))
    await play(cast, root, trust=trust, on_permission=person.prompt)
    assert len(person.asked) == (1 if trust else 2) and (tmp_path / "out/new").exists() == trust
    assert SECRET not in (root / "seen").read_text()


async def test_a_fix_asks_only_for_what_changes_something(root):
    reading = [
        "git status",
        "ls -la src",
        "git log --oneline -5",
        "grep -rn 'b =' src | head",
        "cat src/b.py",
    ]
    reading += ["find . -name '*.py'", "sed -n 1,5p src/b.py", "cd src && wc -l *.py", "git diff"]
    person, cast = Person(), Cast(*map(bash, reading), write("src/c.py"), bash("make test"), bash("git show"))
    await play(cast, root, on_permission=person.prompt)
    assert person.asked == ["write_file", "make test"]
    assert not any(result.is_error for result in cast.results()[:10])
