from retinue import AgentLoop
from retinue.testing import Scripted


async def test_a_script_may_be_a_sync_function():
    model = Scripted(lambda request: request.messages[-1].content.upper())
    assert (await AgentLoop([model]).run("hello").result).text == "HELLO"
