import pytest
from genai_prices import Usage, calc_price

from retinue.backends import OpenAI, from_spec

from support.asking import all_wires, ask
from support.model_server import Answer, ModelServer, Raw
from support.model_wire import WIRES

LISTED = {"openai": "gpt-5", "responses": "gpt-5", "anthropic": "claude-haiku-4-5"}


async def spent_on(answer, wire, model):
    with ModelServer(answer) as server:
        return (await ask(server.backend(wire, model))).spent


def list_price(model, **usage):
    return pytest.approx(float(calc_price(Usage(**usage), model).total_price))


@all_wires
async def test_a_listed_model_is_priced_with_its_cache_discount(wire):
    spent = await spent_on(Answer("Hi", input_tokens=1000, cached_tokens=800), wire, LISTED[wire])
    assert spent.cost == list_price(LISTED[wire], input_tokens=1000, cache_read_tokens=800, output_tokens=5)


async def test_cache_writes_count_as_input():
    events = WIRES["anthropic"].events(Answer("Hi", input_tokens=10), finish=True)
    events[0]["message"]["usage"]["cache_creation_input_tokens"] = 90
    model = LISTED["anthropic"]
    spent = await spent_on(Raw(events), "anthropic", model)
    assert (spent.input_tokens, spent.cache_write_tokens) == (100, 90)
    assert spent.cost == list_price(model, input_tokens=100, cache_write_tokens=90, output_tokens=5)


@all_wires
@pytest.mark.parametrize("cost", [0, 0.25])
async def test_the_providers_own_cost_wins(wire, cost):
    assert (await spent_on(Answer("Hi", cost=cost), wire, LISTED[wire])).cost == cost


@pytest.mark.guarantee("spend.unknown")
@all_wires
async def test_what_nobody_reported_is_unknown(wire):
    assert await spent_on(Answer("Hi", input_tokens=None), wire, LISTED[wire]) is None
    spent = await spent_on(Answer("Hi"), wire, "home-made")
    assert (spent.input_tokens, spent.cache_write_tokens, spent.cost) == (10, None, None)


async def test_contradictory_usage_has_no_cost_but_keeps_the_reply():
    spent = await spent_on(Answer("Hi", input_tokens=1, cached_tokens=50), "openai", "gpt-5")
    assert (spent.output_tokens, spent.cost) == (5, None)


def test_priced_depends_on_the_model_and_the_endpoint():
    backend = OpenAI("gpt-5", api_key="unused")
    assert backend.priced
    assert not backend.with_model("home-made").priced
    assert not backend.with_model("deepseek-chat").priced
    assert OpenAI("deepseek-chat", base_url="https://api.deepseek.com").priced
    assert not from_spec("ollama:gpt-5").priced
