"""No token of an MCP server's configuration is in what is said of its failure."""

import logging
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from retinue.integrations.mcp import McpTools

pytestmark = pytest.mark.guarantee("sandbox.secrets")
TOKEN = "planted-token-0123456789"


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(401, f"{TOKEN} is not valid")

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def address():
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


async def failure_of(server):
    with pytest.raises(ConnectionError) as caught:
        async with McpTools({"crm": server}):
            pass
    return str(caught.value)


@pytest.mark.parametrize("kind", ["sse", "http"])
@pytest.mark.parametrize("url", ["{0}/sse?key={1}", "{0}/{1}/sse", "me:{1}@{0}/sse"])
async def test_a_token_in_the_address(address, kind, url, caplog):
    said = await failure_of({"type": kind, "url": "http://" + url.format(address, TOKEN)})
    assert "crm" in said and TOKEN not in said + caplog.text and ("401" in said or kind == "http")


async def test_a_token_that_a_dying_server_prints():
    code = "import os, sys; sys.exit(f'refused: {os.environ[\"CRM_TOKEN\"]} {sys.argv[1:]}')"
    arguments = ["-c", code, "--api-key", TOKEN[::-1]]
    said = await failure_of({"command": sys.executable, "args": arguments, "env": {"CRM_TOKEN": TOKEN}})
    assert "refused" in said and TOKEN not in said and TOKEN[::-1] not in said


def test_an_address_in_the_sdks_own_log(caplog):
    error = ValueError(f"401 for url 'http://crm.test/messages?key={TOKEN}'")
    logging.getLogger("mcp.client.sse").error("Error in post_writer", exc_info=error)
    assert "401 for url 'http://crm.test'" in caplog.text and TOKEN not in caplog.text
