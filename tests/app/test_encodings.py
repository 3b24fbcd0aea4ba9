import gzip
import io
import json
import re
import threading
import tracemalloc
import zlib
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, HTTPServer

import fastavro
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from hypothesis import given
from hypothesis import strategies as st

from eventsource_fn import App, Event, RetryLater, Tick
from eventsource_fn.testing import deliver
from tests.support import ROOT
from tests.support.producers import base64_of, cloudevent, collecting, pubsub, sns
from tests.support.servers import HOST, free_port


class Ping(Event):
    text: str


PING = '{"event_type": "Ping", "text": "café"}'.encode()


def outcome(body, headers=None, **options):
    """The event's text, or the dead letter's."""
    app = collecting(Ping, **options)
    letters = deliver(app, body, broker="kafka", headers=headers or {}).dead_letters
    assert all(letter.body == body for letter in letters if isinstance(body, bytes))
    return letters[0].error_message if letters else app.seen[0].text


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (gzip.compress(PING), {"content-encoding": "gzip"}),
        (gzip.compress(PING[:9]) + gzip.compress(PING[9:]), {"Content-Encoding": "GZIP"}),
        (zlib.compress(PING), {"contentEncoding": "deflate"}),
        (b64encode(gzip.compress(PING)), {"content_encoding": "gzip, base64"}),
        (PING.decode().encode("utf-16"), {"content-encoding": "UTF-16"}),
        (PING.decode().encode("latin-1"), {"content-type": "application/json; charset=ISO-8859-1"}),
        (PING, {"content-encoding": "gzip", "content-type": "text/plain; charset=ISO-8859-1"}),
        (b"\0\0\0\0\7" + PING, {}),
        (b"\0\0\0\0\7" + json.dumps(sns(PING.decode())).encode(), {}),
        (pubsub(gzip.compress(PING), attributes={"content-encoding": "gzip"}), {}),
        (gzip.compress(json.dumps(sns(PING.decode())).encode()), {"content-encoding": "gzip"}),
    ],
    ids=range(11),
)
def test_a_declared_encoding_is_read(body, headers):
    assert outcome(body, headers) == "café"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (gzip.compress(PING), "looks like gzip"),
        (b64encode(PING), "looks like base64"),
        (b64encode(gzip.compress(PING)), "gzip in base64"),
        (json.dumps(PING.decode()).encode(), "inside a JSON string"),
        (b'["software.amazon.payloadoffloading.PayloadS3Pointer", {}]', "points to S3"),
        (b"\0\0\0\0\7\x08cafe", "Schema Registry"),
        (b"\0\0\0\0\7" + b"{[" * 200, "Schema Registry"),
        (b"Obj\x01\x04", "Avro"),
        (b"\x0a\x04cafe\x10\x01", "binary"),
        (b"<ping/>", "XML"),
        (PING.decode().encode("utf-16"), "UTF-16"),
        (PING.decode().encode("latin-1"), "`text` is not valid UTF-8"),
        (PING[:-1] + b', "unused": [-Infinity]}', "holds -Infinity"),
        (b'{"event_type": "Ping", "text": "\\ud83d\\ude00 \\ud83d"}', "surrogate"),
        (b'{"event_type": "Ping", "text": "", "unused": "\\ude00 and"}', "surrogate"),
    ],
    ids=range(15),
)
@pytest.mark.parametrize("headers", [{}, {"event_type": "Ping"}], ids=["untyped", "typed"])
def test_anything_else_is_refused_by_name(body, cause, headers):
    message = outcome(body, headers)
    assert cause in message
    assert "decoder=" in message


@pytest.mark.parametrize(
    ("body", "encoding", "cause"),
    [
        (gzip.compress(PING)[:-9], "gzip", "not gzip as declared"),
        (b"\x1b\x03", "br", "declared as br"),
        (b"\x1b\x03", "bz2_codec", "declared as bz2_codec"),
    ],
    ids=range(3),
)
def test_a_wrong_declaration_is_named(body, encoding, cause):
    assert cause in outcome(body, {"content-encoding": encoding})


def test_decompression_stops_at_the_size_limit_even_in_many_parts():
    part = gzip.compress(b" " * 2**26)
    assert "once it is decompressed" in outcome(part * 100, {"content-encoding": "gzip"})
    inner = sns(base64_of(part), **{"content-encoding": "gzip, base64"})
    tracemalloc.start()
    try:
        outcome({"Records": [{"EventSource": "aws:sns", "Sns": inner}] * 20})
        assert tracemalloc.get_traced_memory()[1] < 2**29
    finally:
        tracemalloc.stop()


@given(
    st.sampled_from(
        [b"", b"\0", b"{", b"[", b"\x1f\x8b", b"\xf3\x89\x9a\xc2", b"\x89BIN\r\n\x1a\n\0\1"]
    ),
    st.binary(max_size=40),
    st.sampled_from(["", "gzip", "deflate", "base64", "utf-16", "cp99999"]),
)
def test_any_bytes_are_refused_with_our_own_words(start, rest, encoding):
    message = outcome(start + rest, {"content-encoding": encoding})
    assert re.match("the (body|message|field)|malformed envelope", message)


def test_a_decoder_gets_the_innermost_body_and_all_headers():
    def reversed_text(body, headers):
        return {"text": body[::-1].decode() + headers["ce-source"]}

    body = sns(cloudevent("Ping", data_base64=base64_of(b"-eht")))
    assert outcome(body, decoder=reversed_text) == "the-shop"
    assert outcome(b"?", decoder=lambda *_: json.dumps(sns(PING.decode()))) == "café"


@pytest.mark.parametrize(
    ("decoder", "cause"),
    [
        (lambda body, headers: 1 / 0, "raised ZeroDivisionError"),
        (lambda body, headers: None, "not NoneType"),
        (lambda body, headers: {"text": object()}, "gave no JSON"),
        (lambda body, headers: body, "binary"),
    ],
)
def test_a_decoders_failure_is_a_dead_letter_with_the_original_bytes(decoder, cause):
    assert cause in outcome(b"\xff\x01", decoder=decoder)


@pytest.mark.parametrize("broker", ["redis", "rabbitmq", "kafka", "sqs"])
@pytest.mark.parametrize("error", [RetryLater(9), ConnectionRefusedError()])
def test_a_decoder_that_cannot_reach_its_server_costs_no_attempt(broker, error):
    errors, sizes = [error] * 12, []

    def decode(body, headers):
        if errors:
            raise errors.pop()
        return body

    app = collecting(Ping, decoder=decode)

    @app.handler(rate="100/s")
    async def store(events: list[Ping]):
        sizes.append(len(events))

    assert deliver(app, PING, broker=broker).outcomes[-1] == "acked"
    assert ([ctx.attempt for ctx in app.contexts], sizes) == ([1], [1])


def test_a_tick_passes_the_decoder_by():
    app, ticks = App("test", decoder=lambda body, headers: gzip.decompress(body)), []

    @app.schedule("0 3 * * *")
    def nightly(tick: Tick):
        ticks.append(tick)

    deliver(app, {"event_type": "eventsource_fn.Tick", "job": "nightly"})
    assert len(ticks) == 1


@pytest.fixture
def manual():
    names = {}
    page = (ROOT / "docs/guides/producers.md").read_text()
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    return names


def test_the_manuals_avro_decoder(manual):
    schema = {"type": "record", "name": "Order", "fields": [{"name": "orderId", "type": "string"}]}

    class Registry(BaseHTTPRequestHandler):
        def do_GET(self):
            assert self.path.startswith("/schemas/ids/7")
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"schema": json.dumps(schema)}).encode())

    fastavro.schemaless_writer(avro := io.BytesIO(), schema, {"orderId": "A-1"})
    body, port = b"\0\0\0\0\7" + avro.getvalue(), free_port()
    app = collecting(manual["OrderPlaced"], manual["avro_app"](f"http://{HOST}:{port}"))
    assert deliver(app, body, source="orders.placed").outcomes[:9] == ["postponed"] * 9
    with HTTPServer((HOST, port), Registry) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        deliver(app, body, manual["OrderPlaced"](order_id="A-2"), source="orders.placed")
        server.shutdown()
    assert [each.order_id for each in app.seen] == ["A-1", "A-2"]


def test_the_manuals_protobuf_decoder(manual):
    file = descriptor_pb2.FileDescriptorProto(name="orders.proto", syntax="proto3")
    field = {"name": "order_id", "number": 1, "type": "TYPE_STRING", "label": "LABEL_OPTIONAL"}
    file.message_type.add(name="OrderPlaced", field=[field])
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    generated = message_factory.GetMessageClass(pool.FindMessageTypeByName("OrderPlaced"))
    app = collecting(manual["OrderPlaced"], manual["protobuf_app"](generated))
    ids = ["A-1", "", "x" * ord("{"), "x" * ord("[")]
    bodies = [generated(order_id=each).SerializeToString() for each in ids]
    deliver(app, *bodies, headers={"message-type": "OrderPlaced"})
    assert [each.order_id for each in app.seen] == ids
