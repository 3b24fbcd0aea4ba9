"""Azure's Storage Queues and Service Bus."""
