"""How to test an app: no broker, no account and no waiting."""

import asyncio
from decimal import Decimal

import pytest

from eventsource_fn import HandlerDispatchError, PermanentError
from eventsource_fn.runtimes.aws import lambda_handler
from eventsource_fn.testing import deliver, lambda_context, make_context, sqs_event
from examples.orders import OrderPlaced, Shop, app, charge_card, reserve_stock


def placed(card="tok_visa", sku="MUG"):
    return OrderPlaced(order_id="A-1", sku=sku, total=Decimal("12.50"), card=card)


def test_a_flaky_bank_is_retried_and_charges_once():
    shop = Shop()
    result = deliver(app, placed("tok_flaky"), state=shop)
    assert result.outcomes == ["retry", "acked"]
    assert [event.event_type for event in result.emitted] == ["order.paid"]
    assert list(shop.charges.values()) == [Decimal("12.50")]


def test_a_stolen_card_is_dead_lettered_at_once():
    result = deliver(app, placed("tok_stolen"))
    assert [handler for handler, _ in result.failures] == ["charge_card"]
    assert result.dead_letters[0].error_message == "card refused"


def test_a_malformed_body_names_its_field():
    result = deliver(app, '{"event_type": "OrderPlaced", "order_id": "A-1"}')
    assert "`sku`" in result.dead_letters[0].error_message


def test_handlers_are_plain_functions():
    ctx = make_context(state=Shop())
    charge_card(placed(), ctx)
    assert ctx.emitted[0].order_id == "A-1"
    with pytest.raises(PermanentError):
        asyncio.run(reserve_stock(placed(sku="DISCONTINUED"), ctx))


def test_on_lambda_a_failure_fails_the_invocation():
    with pytest.raises(HandlerDispatchError, match="charge_card: ConnectionError"):
        lambda_handler(app)(sqs_event(placed("tok_bank_down")), lambda_context())
