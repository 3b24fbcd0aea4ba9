from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, TypedDict

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from eventsource_fn import App, Base64Bytes, ConfigurationError, DomainEvent, Event
from eventsource_fn.testing import deliver, make_context
from tests.support.producers import collecting

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def read(cls, **fields):
    """The event or the error, which must not depend on whether the body has an id and a time."""
    app, found = collecting(cls), []
    for envelope in ({}, {"event_id": "e", "occurred_at": "2027-01-01T00:00:00Z"}):
        letters = deliver(app, {"event_type": cls.__name__, **envelope, **fields}).dead_letters
        found.append(letters[0].error_message if letters else app.seen[-1])
    without, whole = found
    if isinstance(whole, Event):
        without = msgspec.structs.replace(without, event_id="e", occurred_at=whole.occurred_at)
    assert without == whole
    return whole


class Joined(Event):
    born: datetime


@given(
    st.integers(-(10**10) + 1, 10**10 - 1).filter(lambda it: abs(it) > 10**8),
    st.sampled_from([1, 10**3, 10**6, 10**9]),
)
def test_a_number_is_a_time_in_any_unit(seconds, unit):
    found = read(Joined, born=seconds * unit)
    assert "may be a date" in str(found) or found.born == EPOCH + timedelta(seconds=seconds)


@pytest.mark.parametrize(
    ("sent", "time"),
    [
        (189_302_400_000, "1976-01-01T00:00:00"),
        ("189302400000", "1976-01-01T00:00:00"),
        (-315_619_200_000, "1960-01-01T00:00:00"),
        (1_800_000_000.25, "2027-01-15T08:00:00.250000"),
        (0, "1970-01-01T00:00:00"),
        (253_402_300_799, "9999-12-31T23:59:59"),
        (-62_135_596_800_000, "0001-01-01T00:00:00"),
    ],
)
def test_times(sent, time):
    assert read(Joined, born=sent).born.isoformat() == f"{time}+00:00"


@pytest.mark.parametrize(
    "sent", ["2026", "20260301", 20260301, "202603011000", 20260301100000, 1e300, "nan"]
)
def test_a_time_that_would_be_a_guess_is_refused(sent):
    assert "at `$.born`" in read(Joined, born=sent)


@pytest.mark.parametrize("key", ["occurredAt", "OccurredAt", "OCCURRED_AT"])
@pytest.mark.parametrize("time", ["1976-01-01T00:00:00Z", 189_302_400_000])
def test_the_senders_time_in_any_spelling(key, time):
    app = collecting(Joined)
    deliver(app, {"event_type": "Joined", "event_id": "e", "born": 0, key: time})
    assert app.seen[0].occurred_at == datetime(1976, 1, 1, tzinfo=UTC)


class InStruct(msgspec.Struct):
    opted_out: bool = False
    next: "InStruct | None" = None


@dataclass
class InDataclass:
    opted_out: bool = False


class InModel(BaseModel):
    opted_out: bool = False
    more: list["InModel"] = []


class InDict(TypedDict, total=False):
    opted_out: bool


class Pair(NamedTuple):
    at: datetime
    prefs: InDataclass


class Mail(msgspec.Struct, tag=True):
    opted_out: bool = False


class Post(msgspec.Struct, tag=True):
    street_name: str


class Prefs(Event):
    opted_out: bool = False
    struct: InStruct | None = None
    rows: dict[str, list[InDataclass]] = {}
    model: InModel | None = None
    typed: InDict | None = None
    pair: Pair | None = None
    channels: list[Mail | Post] = []


OUT = {"OptedOut": True}


@pytest.mark.parametrize("cls", [Prefs, InStruct, InDataclass, InModel])
def test_a_key_in_another_case_is_the_missing_field(cls):
    assert read(cls, **OUT).opted_out is True
    assert read(cls, opted_out=False, **OUT).opted_out is False
    assert "two keys are spellings of `opted_out`" in read(cls, optedOut=False, **OUT)


def test_so_it_is_at_any_depth():
    event = read(
        Prefs,
        Struct={"Next": OUT},
        rows={"Key_1": [OUT]},
        model={"More": [OUT]},
        typed=OUT,
        pair=[189_302_400_000, OUT],
        channels=[{"type": "Mail", **OUT}, {"type": "Post", "StreetName": "High"}],
    )
    parts = event.struct.next, event.rows["Key_1"][0], event.model.more[0], event.pair.prefs
    assert all(each.opted_out for each in parts)
    assert (event.typed, event.pair.at.year) == ({"opted_out": True}, 1976)
    assert event.channels == [Mail(True), Post("High")]


def test_a_domain_event_must_say_how_its_bytes_travel():
    class Unclear(DomainEvent):
        scans: list[bytes | None]

    class Clear(DomainEvent):
        scan: Base64Bytes | None

    with pytest.raises(ConfigurationError, match=r"Unclear\.scans.*Base64Bytes"):
        collecting(Unclear, App("test"))
    envelope = {"aggregate_id": "0" * 32, "aggregate_type": "Scan"}
    with pytest.raises(ConfigurationError):
        make_context().emit(Unclear(scans=[], **envelope))
    app = collecting(Clear)
    deliver(app, Clear(scan=b"\xff", **envelope))
    assert app.seen[0].scan == b"\xff"


def test_classes_that_all_contain_each_other_are_looked_at_once_each():
    fields = "".join(f"    part_{n}: 'Part{n} | None' = None\n" for n in range(20))
    exec("".join(f"class Part{n}(msgspec.Struct):\n{fields}" for n in range(20)), globals())
    assert read(globals()["Part0"], Part7={"Part0": {"Part3": {}}}).part_7.part_0.part_3
