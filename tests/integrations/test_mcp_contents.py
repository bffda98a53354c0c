import base64

import pytest
from mcp import types

from retinue.mcp_client.contents import contents_of

from support.model_media import pdf, png


@pytest.mark.guarantee("media.whole")
def test_a_servers_image_and_pdf_are_attached_and_the_rest_is_named():
    image, paper, drawing = (base64.b64encode(each).decode() for each in (png(), pdf(), b"<svg/>"))
    blocks = [
        types.ImageContent(data=image, mime_type="image/png"),
        types.EmbeddedResource(resource=types.BlobResourceContents(uri="demo://a", blob=paper)),
        types.ImageContent(data=drawing, mime_type="image/svg+xml"),
    ]
    text, attachments = contents_of(types.CallToolResult(content=blocks))
    assert [each.data for each in attachments] == [png(), pdf()]
    assert text.startswith("[image content (image/svg+xml) is left out") and drawing not in text
