import pytest

from retinue.tools import Filtered, Policy, ToolRegistry

from support.tool_calls import Recorder, calls_to, fails, names_of, succeeds


@pytest.mark.guarantee("provider.batch")
async def test_each_provider_gets_its_calls_as_one_batch():
    first, second = Recorder("a", "b", label="first"), Recorder("b", "c", label="second")
    registry = ToolRegistry(first, second)
    results = await registry.execute_tool_calls(calls_to("c", "a", "absent", "b", "c"))
    assert [result.call_id for result in results] == ["c0", "c1", "c2", "c3", "c4"]
    assert [r.content for r in results if not r.is_error] == ["second", "first", "first", "second"]
    assert (first.batches, second.batches) == ([["a", "b"]], [["c", "c"]])
    assert await names_of(registry) == ["a", "b", "c"]


async def test_a_broken_provider_fails_only_its_own_calls():
    class Broken(Recorder):
        async def execute_tool_calls(self, calls):
            raise RuntimeError("gone")

    results = await ToolRegistry(Broken("a"), Recorder("b")).execute_tool_calls(calls_to("a", "b"))
    assert [result.is_error for result in results] == [True, False]
    assert "gone" in results[0].content


async def test_a_tool_that_appears_later_is_found():
    inner = Recorder("a")
    registry = ToolRegistry(inner)
    await fails(registry, "b")
    inner.tools = ("a", "b")
    assert await succeeds(registry, "b") == "ran"


async def test_a_filter_hides_and_refuses():
    inner = Recorder("a", "b")
    filtered = Filtered(inner, lambda name: name == "a")
    results = await filtered.execute_tool_calls(calls_to("b", "a"))
    assert [result.is_error for result in results] == [True, False]
    assert (await names_of(filtered), inner.batches) == (["a"], [["a"]])


@pytest.mark.guarantee("provider.grants")
def test_grants_show_through_wrappers_only_when_there_are_some():
    assert not hasattr(Filtered(ToolRegistry(Recorder()), bool), "grants")
    one, two = Policy(Recorder()), Policy(Recorder())
    stack = Filtered(ToolRegistry(Recorder(), one, two), bool)
    one.grants.add("a")
    stack.grants.update(["b"])
    assert (set(stack.grants), stack.grants - {"a"}, two.grants) == ({"a", "b"}, {"b"}, {"b"})
