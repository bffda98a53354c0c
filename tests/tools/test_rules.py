import contextvars
import json
import random
import subprocess

import pytest

from retinue.protocol import ToolCall
from retinue.tools import shell_commands
from retinue.tools.rules import IN_FORCE, Rules

pytestmark = pytest.mark.guarantee("permit.arguments")


def judge(rules, tool, root=".", grants=(), **arguments):
    return rules.judge(ToolCall("1", tool, json.dumps(arguments)), grants=grants, root=root)


def shell(rules, command, grants=()):
    return judge(rules, "bash", grants=grants, command=command).verdict


REVIEW = Rules(["Bash(git diff:*), bash(head *)", "Bash(git merge-base:*)", "Bash(npm*)"])


@pytest.mark.parametrize(
    "command",
    [
        "git diff",
        "  git   diff HEAD~1 -- '*.py' \"a b\" a\\;b HEAD@{1} é\n",
        "git diff 2>&1 | head -3",
        "git diff >/dev/null && git diff --stat; git diff",
        "# the change\ngit diff \\\n  --stat # briefly",
        "git diff 'a; rm x' \"end$\"",
        'git diff "$(git merge-base main HEAD)"..HEAD',
    ],
)
def test_a_line_of_allowed_commands_runs(command):
    assert shell(REVIEW, command) == "allow"


@pytest.mark.parametrize(
    "command",
    [
        *(f"git diff{joint}rm x" for joint in ("; ", " && ", " || ", " | ", " & ", "\n", "\n\\", " \\ #; ")),
        *(f"git diff {rest}" for rest in ("$(rm x)", '"`rm x`"', "<(rm x)", "${a:-$(rm x)}", "$((a))", "$A")),
        *(f"git diff {rest}" for rest in ("> x", ">> x", "&> x", ">&x", "< x", ">/dev/null.x", "'open")),
        *(f"{start} git diff" for start in ("env X=1", "X=1", "X=1;", "export X=1;", "> x", "sudo")),
        "git diff <<E\n`rm x`\nE",
        "bash -c 'git diff'",
        "git difftool",
        "git diff\\\ntool",
        "git diff\rtool",
        "'git diff'",
        "git() { rm x; }; git diff",
        "npm_config=1 rm x",
        "",
        "git diff " + "$(git diff " * 50 + ")" * 50,
        pytest.param("git diff " + "x" * 200_000, id="long"),
        pytest.param("git diff;" * 1001, id="many"),
    ],
)
def test_nothing_else_slips_past_an_allow_rule(command):
    assert shell(REVIEW, command) == "ask"


def test_bash_runs_only_the_commands_that_were_found_in_a_plain_line(tmp_path):
    pieces = [*" \n\\'\"#;&|()`${}=", "ok ", " ok", "; ok ", "no", "$(ok ", "\\\n", " 2>&1", "\r", "[", "]"]
    draw = random.Random(1)
    lines = {"ok " + "".join(draw.choices(pieces, k=draw.randint(1, 7))) for _ in range(6000)}
    allowed = [line for line in sorted(lines) if shell(Rules("Bash(ok:*)"), line) == "allow"]
    assert len(allowed) > 300
    script = (
        'PATH=; ok() { :; }; command_not_found_handle() { printf "%q\\n" "$line" >>strays; }\n'
        'while IFS= read -rd "" line; do eval "$line"; done; wait'
    )
    subprocess.run(["bash", "-c", script], input="\0".join([*allowed, ""]).encode(), cwd=tmp_path, check=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == []


@pytest.mark.parametrize(
    "command",
    ["rm", "ls; rm x", "ls $(rm x)", "X=1 rm x", "env X=1 /bin/rm x", "\\rm x", "bash -c 'ls; rm x'"],
)
def test_a_deny_rule_finds_a_command_under_the_usual_wrappers(command):
    assert shell(Rules("Bash", "Bash(rm:*)"), command, grants={"bash"}) == "deny"


def test_the_spacing_of_a_deny_rule_does_not_matter():
    assert shell(Rules("Bash", "Bash(git\u00a0push  -f:*)"), "git push -f") == "deny"


def test_beside_a_deny_rule_the_whole_shell_asks_only_for_what_cannot_be_parsed():
    rules = Rules("Bash", "Bash(rm:*)")
    assert [shell(rules, each) for each in ("echo rm > x", "rmdir x", "echo 'a")] == ["allow", "allow", "ask"]
    assert not rules.hides("bash")


@pytest.mark.parametrize(
    ("command", "rules", "other"),
    [
        ("git diff --stat", ("Bash(git diff:*)",), "rm -f x"),
        ("git diff | wc -l", ("Bash(git diff:*)", "Bash(wc -l)"), "wc -c"),
        ("rm *", ("Bash(rm \\*)",), "rm -rf x"),
        ("echo a,b) > x", ("Bash(echo a,b) > x)",), "echo a"),
    ],
)
def test_always_grants_the_narrow_rules_that_were_shown(command, rules, other):
    assert judge(Rules(), "bash", command=command) == ("ask", rules, "")
    assert (shell(Rules(), command, rules), shell(Rules(), other, rules)) == ("allow", "ask")
    assert shell(Rules(), other, {"bash"}) == "allow"


def test_an_ask_rule_with_an_argument_asks_every_time():
    rules = Rules("Bash", ask="Bash(git push *)")
    assert judge(rules, "bash", grants={"bash", "Bash(git push)"}, command="git push") == ("ask", (), "")


@pytest.mark.parametrize(
    ("pattern", "denied", "open_"),
    [
        ("./.env", [".env", "a/../.env", "link", ".ENV", "{root}/.env"], ["a/.env", ".env2"]),
        (".env", [".env", "a/b/.env", "new\nline/.env"], ["env"]),
        ("secrets/**", ["secrets/a/b", "a/secrets/b"], ["a/secrets2/b"]),
        ("./secrets/**", ["secrets/a"], ["a/secrets/b"]),
        ("a/secrets/**", ["a/secrets/b"], ["b/a/secrets/b"]),
        (r"./app/\[id\]/**", ["app/[id]/a"], ["app/i/a"]),
        ("./app/[id]/**", ["app/[id]/a", "app/i/a"], ["app/x/a"]),
        ("./Finance (2024)/**", ["Finance (2024)/a"], ["Finance 2024/a"]),
        (r"./a\),b", ["a),b"], ["a"]),
        ("/secrets", ["secrets", "secrets/a"], ["secrets2"]),
        ("//**/*.key", ["a/b.key", "a.key/b"], ["key"]),
        ("keys/", ["a/keys/b"], ["a/keys2"]),
        ("./link", ["link", ".env"], ["a"]),
        ("/{root}/*.pem", ["a.pem"], ["a.txt"]),
        ("~/.ssh/**", ["home/.ssh/key"], [".ssh/key"]),
    ],
)
def test_paths(tmp_path, monkeypatch, pattern, denied, open_):
    root = tmp_path / "a [b]*"
    root.mkdir()
    (root / "link").symlink_to(".env")
    monkeypatch.setenv("HOME", str(root / "home"))
    rules = Rules(deny=f"Read({pattern.format(root=tmp_path / 'a*')})", default="allow")
    for tool in ("read_file", "grep", "edit_file"):
        verdicts = [judge(rules, tool, root, path=p.format(root=root)).verdict for p in denied + open_]
        assert verdicts == ["deny"] * len(denied) + ["allow"] * len(open_)
    assert rules.denies_path(root / denied[0], root) and not rules.denies_path(root / open_[0], root)


def test_neither_a_link_nor_dots_lead_out_of_an_allowed_folder(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/out").symlink_to(tmp_path)
    paths = ("src/a.py", "src/../a.py", "src/out/a.py", "src/out/../a.py", "srcs/a.py")
    for tool in ("edit_file", "write_file"):
        verdicts = [judge(Rules("Edit(src/**)"), tool, tmp_path, path=path).verdict for path in paths]
        assert verdicts == ["allow", "ask", "ask", "ask", "ask"]


def test_a_denied_link_covers_whatever_it_leads_to_now(tmp_path):
    rules, link = Rules(deny="Read(./secrets)"), tmp_path / "secrets"
    for target, other in (("march", "april"), ("april", "march")):
        link.unlink(missing_ok=True)
        link.symlink_to(target)
        verdicts = [
            judge(rules, "read_file", tmp_path, path=f"{each}/key").verdict for each in (target, other)
        ]
        assert verdicts == ["deny", "allow"]


def test_a_read_rule_covers_searches_of_its_folder_and_no_others(tmp_path):
    (tmp_path / "src").mkdir()
    rules = Rules("Read(src/**)", default="deny")
    assert [judge(rules, "grep", tmp_path, path=path).verdict for path in ("src", ".")] == ["allow", "deny"]
    globs = [judge(rules, "glob", tmp_path, path="src", pattern=each).verdict for each in ("**/*", "../*")]
    assert globs == ["allow", "deny"]


@pytest.mark.parametrize("pattern", ["./key", "/app/key", "./app/key", "/{project}/app/key"])
def test_a_path_rule_holds_in_a_subfolder_and_in_its_worktree(tmp_path, pattern):
    project = tmp_path / "project"
    rules = Rules(deny=f"Read({pattern.format(project=project)})", root=project / "app", project=project)
    for root in (project / "app", tmp_path / "worktree/app"):
        assert [judge(rules, "read_file", root, path=p).verdict for p in ("key", "b")] == ["deny", "allow"]


def test_domains():
    rules = Rules(
        "WebFetch(domain:*.example.com),WebFetch(domain:Bücher.test)", "WebFetch(domain:x.example.com)"
    )
    urls = (
        "https://a.example.com:8/",
        "http://bücher.test",
        "http://X.example.com./",
        "http://a.example.com@b.test",
    )
    assert [judge(rules, "web_fetch", url=url)[:2] for url in urls] == [
        ("allow", ()),
        ("allow", ()),
        ("deny", ()),
        ("ask", ("WebFetch(domain:b.test)",)),
    ]


@pytest.mark.parametrize(("tool", "key"), [("agent", "subagent_type"), ("task", "agent-type")])
def test_agents_in_both_dialects(tool, key):
    rules = Rules(deny="Agent(code-reviewer),Task(general-purpose)")
    names = ("code-reviewer", "Code Reviewer", "kit:code-reviewer", None, "writer")
    assert [judge(rules, tool, **{key: name}).verdict for name in names] == ["deny"] * 4 + ["allow"]


def test_a_restriction_on_every_path_covers_the_tools_that_one_on_some_paths_does():
    for rule, tool in [("Read", "grep"), ("Read", "glob"), ("Edit", "write_file")]:
        verdicts = [
            judge(Rules(deny=f"{rule}({paths})", default="allow"), tool, path="a", pattern="a").verdict
            for paths in ("a", "*")
        ]
        assert verdicts == ["deny"] * 2


def test_layers_add_up_but_a_deny_or_an_ask_in_either_binds():
    host = Rules("Bash(git diff:*)", "Write", "mcp__git")
    for both in (host | Rules("Bash(ls),Write,mcp__git__log"), Rules("Bash(ls),Write,mcp__git__log") | host):
        assert shell(both, "git diff; ls") == "allow"
        assert both.hides("write_file") and judge(both, "mcp__git__log").verdict == "ask"
    assert shell(host | Rules(ask="Bash"), "git diff") == "ask"


def test_a_limit_narrows_and_never_grants():
    limit = Rules(only="Bash(git:*)", deny="Read(.env)", default="allow")
    rules = Rules("Bash(git diff:*),Bash(ls)").narrowed(limit)
    assert [shell(rules, each) for each in ("git diff", "git push", "ls")] == ["allow", "ask", "deny"]
    assert shell(rules, "ls", {"bash"}) == "deny" and rules.denies_path("/a/.env", "/a")
    assert rules.may_prompt() and not rules.narrowed(Rules(default="allow", prompts=False)).may_prompt()


def test_rules_about_no_tool_are_named():
    rules = Rules("Edit,Wrote,mcp__git", "Bash(rm:*),mcp__db__*")
    assert rules.unmatched(["edit_file", "bash", "mcp__git__log"]) == ["Wrote", "mcp__db__*"]


@pytest.mark.parametrize("rule", ["Bash(", "Bash()", "WebFetch(example.com)", "deploy(x)", "Edit Write", 3])
def test_a_rule_that_cannot_be_read_is_refused(rule):
    with pytest.raises(ValueError, match="deny takes"):
        Rules(deny=[rule])


def test_a_plain_name_parses_nothing(monkeypatch):
    monkeypatch.delattr(shell_commands, "parse")
    assert shell(Rules("Bash", "Read(.env)"), "anything") == "allow"


READERS = Rules("Bash(git diff:*),Bash(git grep *),Bash(git * log*),Bash(find *),Bash(sort:*),Bash(echo:*)")


@pytest.mark.guarantee("permit.options")
@pytest.mark.parametrize(
    "command",
    [
        *(f"git diff {option}" for option in ("--output=x", "--outp x", "'--out'put=x", "--ext-diff")),
        "git diff --submodule=diff",
        *(f"find . {option}" for option in ("-delete", r"-exec rm {} \;", "-fprint x", "-{delete,print}")),
        *("find . $(echo -delete)", "find *", "sort -uo x y", "git grep -Orm x", "git -c core.pager=x log"),
    ],
)
def test_a_wildcard_covers_no_option_that_writes_or_executes(command, tmp_path):
    (tmp_path / "-delete").touch()
    verdict, rules, _ = judge(READERS, "bash", tmp_path, command=command)
    assert verdict == "ask" and not any(rule.endswith(":*)") for rule in rules)
    assert judge(READERS, "bash", tmp_path, grants=rules, command=command).verdict == "allow"


@pytest.mark.guarantee("permit.options")
def test_harmless_options_and_those_that_a_rule_spells_out_are_covered():
    harmless = ["git diff --output-indicator-new=+ -O x", "find . -name '*.py' -executable", "sort -rn x"]
    assert {shell(READERS, command) for command in harmless} == {"allow"}
    assert shell(Rules("Bash(sed -i:*)"), "sed -i s/a/b/ x") == "allow"
    assert shell(Rules("Bash(git:*)"), "git -c user.name=A commit -m show") == "allow"


@pytest.mark.guarantee("permit.options")
@pytest.mark.parametrize(
    "command",
    [
        "git -C . commit",
        "git --no-pager -c 'user.name=A B' --git-dir .git commit -m x",
        "env git -C commit -C '' commit",
        "docker --context a compose -f b.yml down",
    ],
)
def test_a_restriction_holds_whatever_options_stand_before_the_subcommand(command):
    listed = "Bash(git commit:*),Bash(docker compose down)"
    assert [shell(Rules("Bash", **{kind: listed}), command) for kind in ("deny", "ask")] == ["deny", "ask"]


@pytest.mark.guarantee("permit.options")
def test_a_subcommands_name_among_the_arguments_is_not_denied_and_an_alias_asks():
    rules = Rules("Bash", "Bash(git commit:*)")
    assert shell(rules, "git -C . log --grep commit") == "allow"
    assert shell(rules, "git -c alias.save=commit save") == "ask"


def test_a_star_may_stand_anywhere_in_a_restricted_name():
    rules = Rules("mcp__db__*_row,mcp__db", "mcp__*__delete_*,Web*")
    assert [rules.hides(tool) for tool in ("mcp__db__delete_row", "web_fetch", "mcp__db__get")] == [1, 1, 0]
    with pytest.raises(ValueError, match="allow takes"):
        Rules("mcp__*__get_*")


def test_a_bracket_in_a_command_may_be_escaped():
    rules = Rules(r'Bash(python -c "print\(1\)"),Bash(echo ":\)"),Bash(find . \( -name a \))')
    commands = ['python -c "print(1)"', 'echo ":)"', r"find . \( -name a \)"]
    assert {shell(rules, command) for command in commands} == {"allow"}


def test_a_call_that_is_abandoned_leaves_the_rules_of_whoever_collects_it():
    abandoned, rules = Rules(deny="Read(a)").in_force(), Rules(deny="Read(b)")
    contextvars.copy_context().run(abandoned.__enter__)
    with rules.in_force():
        abandoned.__exit__(None, None, None)
        assert IN_FORCE.get() == (rules,)
