from retinue.cli.options import Options
from retinue.cli.plan import Plan


def test_a_cost_cap_warns_of_an_agents_model_that_has_no_price(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "never-sent")
    (tmp_path / "poet.md").write_text("---\ndescription: Rhymes.\nmodel: claude-unheard-of\n---\nRhyme.\n")

    Plan(Options(model="anthropic:claude-haiku-4-5", agents_dir=[tmp_path], max_cost=1.0)).warn()

    warnings = capfd.readouterr().err
    assert "anthropic:claude-unheard-of has no known price" in warnings
    assert "anthropic:claude-haiku-4-5 has" not in warnings
