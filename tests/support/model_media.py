"""Small but valid files of each kind that a model can be shown."""

import struct
import zlib


def png(shade=0, side=8):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    rows = (b"\0" + bytes([shade]) * side) * side
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks


def pdf(pages=1):
    kids = " ".join(f"{3 + page} 0 R" for page in range(pages))
    objects = ["/Type /Catalog /Pages 2 0 R", f"/Type /Pages /Kids [{kids}] /Count {pages}"]
    objects += ["/Type /Page /Parent 2 0 R /MediaBox [0 0 99 99]"] * pages
    body = "".join(f"{number} 0 obj <<{each}>> endobj\n" for number, each in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer <</Root 1 0 R>>\n%%EOF\n".encode()
