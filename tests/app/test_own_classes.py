import json
import random
import subprocess
import sys
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal

import msgspec
import pytest
from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_validator
from pydantic.alias_generators import to_camel

from eventsource_fn import (
    App,
    ConfigurationError,
    Context,
    DomainEvent,
    Event,
    InMemoryEventBus,
    Publisher,
    as_event,
)
from eventsource_fn.runtimes.aws import lambda_handler
from eventsource_fn.testing import deliver, kinesis_event, lambda_context, make_context, sqs_event


@as_event("model", key="order_id")
class Model(BaseModel):
    model_config = ConfigDict(extra="forbid")
    order_id: str
    total: Decimal


@as_event("data", key=lambda it: it.order_id)
@dataclass
class Data:
    order_id: str
    total: Decimal


class Struct(msgspec.Struct, tag="struct", forbid_unknown_fields=True):
    order_id: str
    total: Decimal

    @property
    def ordering_key(self):
        return self.order_id


class Theirs(BaseModel):
    """The shape of eventsource-py's DomainEvent."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    event_id: uuid.UUID = Field(default_factory=uuid.uuid4)
    event_type: str = ""
    occurred_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    aggregate_id: uuid.UUID
    tenant_id: uuid.UUID | None = None
    correlation_id: uuid.UUID = Field(default_factory=uuid.uuid4)
    causation_id: uuid.UUID | None = None


class Ours(DomainEvent):
    aggregate_type: str = "Order"


each_kind = pytest.mark.parametrize("cls", [Model, Data, Struct])


def collecting(annotation, **options):
    app, seen = App("orders", **options), []

    def collect(event, ctx: Context):
        seen.append(event)
        return ctx

    collect.__annotations__["event"] = annotation
    app.handler(collect)
    return app, seen


async def test_every_kind_arrives_whole_by_every_way_in():
    app, seen = collecting(Model | Data | Struct)
    rng = random.Random(3)
    events = [
        rng.choice([Model, Data, Struct])(
            order_id="".join(rng.choices('a"\\é\n😀', k=5)), total=Decimal(rng.randrange(10**30))
        )
        for _ in range(30)
    ]
    for event in events[:15]:
        await app.dispatch(event)
    await InMemoryEventBus(app).publish(*events[15:])
    assert sorted(map(repr, seen)) == sorted(map(repr, events))


@each_kind
def test_it_travels_in_our_envelope_under_its_name_and_key(cls):
    app, seen = collecting(cls)
    payload = sqs_event(event := cls(order_id="A-1", total=Decimal("1.10")))
    body = json.loads(payload["Records"][0]["body"])
    assert (body["event_type"], body["total"]) == (cls.__name__.lower(), "1.10")
    assert uuid.UUID(body["event_id"]) and datetime.fromisoformat(body["occurred_at"])
    assert kinesis_event(event)["Records"][0]["kinesis"]["partitionKey"] == "A-1"
    lambda_handler(app)(payload, lambda_context())
    assert seen == [event]


@each_kind
def test_an_invalid_body_is_permanent_and_its_values_stay_out_of_the_error(cls):
    app, _ = collecting(cls)
    body = {"event_type": cls.__name__.lower(), "order_id": "A-1", "total": "4111-1111"}
    (letter,) = deliver(app, body).dead_letters
    assert (letter.attempts, letter.error_type) == (1, "DeserializationError")
    assert "total" in letter.error_message
    assert "4111" not in letter.error_message


def test_a_models_aliases_validators_and_own_type_apply():
    class Paid(BaseModel):
        model_config = ConfigDict(alias_generator=to_camel, extra="forbid")
        event_type: str = "order.paid"
        event_id: str
        order_id: str

        @field_validator("order_id")
        @classmethod
        def upper(cls, value):
            return value.upper()

    class Helper(Paid):
        pass

    app, seen = collecting(Paid)
    body = {"eventType": "order.paid", "eventId": "e1", "orderId": "a"}
    deliver(app, body, Paid(eventId="e1", orderId="a"))
    assert seen == [Paid(eventId="e1", orderId="A")] * 2


def test_a_missing_id_is_the_transports_on_every_attempt():
    app, ids = App("orders", default_event=Theirs), []

    @app.handler
    def fail(event: Theirs):
        ids.append(event.event_id)
        raise ValueError

    payload = sqs_event({"aggregate_id": str(uuid.uuid4())})
    for _ in range(2):
        with pytest.raises(ExceptionGroup):
            lambda_handler(app)(payload, lambda_context())
    assert ids == [ids[0]] * 2


def test_each_handler_has_its_own_copy_and_a_handler_of_all_events_gets_the_data():
    app, seen = App("orders", concurrency=1), {}

    @app.handler
    async def a_vandal(event: Data):
        event.order_id = "changed"

    @app.handler
    async def b_reader(event: Data):
        seen["own"] = event.order_id

    @app.handler
    async def c_audit(event: Event):
        seen["raw"] = event.event_type, event.data["order_id"]

    deliver(app, Data("A-1", Decimal(1)))
    assert seen == {"own": "A-1", "raw": ("data", "A-1")}


def test_a_model_may_be_a_field_of_the_other_kinds():
    class Holder(Event):
        models: list[Model]

    @dataclass
    class Box:
        model: Model | None = field(default=None)

    app, seen = collecting(Holder | Box)
    model = Model(order_id="A-1", total=Decimal(2))
    result = deliver(app, Holder(models=[model]), Box(model), {"event_type": "Box", "model": {}})
    assert [getattr(it, "models", None) or [it.model] for it in seen] == [[model]] * 2
    assert "order_id: Field required" in result.dead_letters[0].error_message


@each_kind
@pytest.mark.parametrize("bus", ["redis"], indirect=True)
async def test_emitted_objects_have_the_same_ids_on_every_attempt(cls, bus):
    app = App("orders")

    @app.handler
    def ship(event: Ours, ctx: Context):
        ctx.emit(parcel := cls(order_id="A-1", total=Decimal(1)))
        ctx.emit(parcel)
        parcel.order_id = "changed later"

    cause = Ours(aggregate_id=uuid.uuid4())
    async with Publisher(bus.url, prefix=bus.prefix) as publisher:
        for _ in range(2):
            await app.dispatch(cause, publisher=publisher)
    reader, seen = App("reader", concurrency=1), []

    def read(event, ctx: Context):
        seen.append((ctx.event_id, event.order_id))

    read.__annotations__["event"] = cls
    reader.handler(read)
    await bus.run(reader)
    assert seen[:2] == seen[2:]
    assert (len(set(seen)), seen[0][1]) == (2, "A-1")


@pytest.mark.parametrize("cause_class", [Ours, Theirs])
@pytest.mark.parametrize("cls", [Ours, Theirs])
def test_an_emitted_domain_event_inherits_its_lineage(cause_class, cls):
    cause = cause_class(aggregate_id=uuid.uuid4(), tenant_id=uuid.uuid4())
    first, again = (make_context(cause).emit(cls(aggregate_id=cause.aggregate_id)) for _ in "12")
    assert first.event_id == again.event_id
    assert (first.tenant_id, first.correlation_id) == (cause.tenant_id, cause.correlation_id)
    assert str(first.causation_id) == str(cause.event_id)
    names = ("aggregate_id", "tenant_id", "correlation_id", "causation_id")
    chosen = {name: uuid.uuid4() for name in names}
    emitted = make_context(cause).emit(cls(**chosen))
    assert {name: getattr(emitted, name) for name in names} == chosen


def test_what_would_not_arrive_whole_is_refused_before_it_is_sent():
    class Login(BaseModel):
        password: SecretStr

    @dataclass
    class Click:
        event_type: str

    for event, message in [
        (Login(password="hunter2"), "would be sent as stars"),
        (Click("double"), "its event_type is 'double'"),
        (Data("A-1", "much"), "total"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_context().emit(event)


def test_mistakes_with_as_event_are_refused():
    with pytest.raises(ConfigurationError, match="Model has no field 'id'"):
        as_event(key="id")(Model)
    with pytest.raises(ConfigurationError, match="above @dataclass"):
        as_event("x")(Ours)
    with pytest.raises(ConfigurationError, match="takes the type's name"):
        as_event(Model)
    with pytest.raises(ConfigurationError, match="not BaseModel"):
        collecting(BaseModel)


def test_we_never_import_pydantic_first():
    code = "import sys, eventsource_fn.testing, eventsource_fn.runtimes.aws; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "eventsource_fn.app.models" in modules
    assert "pydantic" not in modules
