"""A billing service on pydantic and SQLAlchemy.

eventsource-fn run-local examples.billing.app --events examples/billing/events.jsonl
"""
