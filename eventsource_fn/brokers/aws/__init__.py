"""SQS, and SNS and EventBridge to publish to."""
