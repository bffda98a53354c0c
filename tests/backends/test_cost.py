from types import SimpleNamespace

import pytest
from genai_prices import Usage, calc_price
from genai_prices.data_snapshot import get_snapshot

from retinue.backends import Anthropic, ConfigurationError, OpenAI, from_spec
from retinue.backends.prices import Price
from retinue.protocol import Spent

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
    assert not from_spec("ollama:gpt-5", base_url="https://ollama.com").priced


@all_wires
@pytest.mark.parametrize("cost", [float("nan"), float("inf"), -1])
async def test_a_senseless_cost_is_unknown(wire, cost):
    spent = await spent_on(Answer("Hi", cost=cost), wire, "home-made")
    assert (spent.output_tokens, spent.cost) == (5, None)


async def test_thinking_that_is_only_in_the_total_is_counted():
    events = WIRES["openai"].events(Answer("Hi", input_tokens=100, output_tokens=10), finish=True)
    events[-2]["usage"]["total_tokens"] = 5110
    spent = await spent_on(Raw(events), "openai", "home-made")
    assert (spent.input_tokens, spent.output_tokens) == (100, 5010)


@pytest.mark.parametrize("model", ["home-made", "gpt-5"])
@pytest.mark.parametrize(("price", "cost"), [((2, 10), 2.5), ((2, 10, 0.5), 1.9)])
async def test_a_given_price_is_used_for_that_model_alone(model, price, cost):
    with ModelServer(Answer("Hi", input_tokens=10**6, cached_tokens=400_000, output_tokens=50_000)) as server:
        backend = from_spec(f"openai:{model}", base_url=server.base_url("openai"), price=price)
        assert (await ask(backend)).spent.cost == pytest.approx(cost)
    assert backend.priced and backend.with_model(model).priced and not backend.with_model("other").priced


@pytest.mark.parametrize("price", [(1,), (1, -1), (1, float("nan")), "1,2", 3, ("1", "2")])
def test_a_senseless_price_is_refused(price):
    with pytest.raises(ConfigurationError, match="million tokens"):
        OpenAI("m", api_key="unused", price=price)


def test_every_listed_model_costs_what_the_library_says():
    usage = {"input_tokens": 300_000, "cache_read_tokens": 900, "cache_write_tokens": 70, "output_tokens": 50}
    compared = 0
    for provider in get_snapshot().providers:
        for model in provider.models:
            price = Price(model.id, ())
            price._listing = SimpleNamespace(model=model, provider=provider)
            if price._flat_rates:
                compared += 1
                listed = float(model.calc_price(Usage(**usage), provider).total_price)
                assert price.cost(Spent(**usage)) == pytest.approx(listed), model.id
    assert compared > 100


async def test_the_context_window_is_known_from_the_list():
    with ModelServer() as server:
        backend = server.backend("anthropic", LISTED["anthropic"])
        await ask(backend)
    assert (backend.context_window, backend.with_model("home-made").context_window) == (200_000, None)


async def test_a_large_gpts_window_leaves_out_what_is_kept_for_output():
    with ModelServer() as server:
        backend = server.backend("responses", "gpt-5")
        await ask(backend)
    assert backend.context_window == 272_000


def test_the_models_that_the_aliases_name_have_a_price():
    assert all(Anthropic(alias, api_key="unused").priced for alias in ("opus", "sonnet", "haiku"))
