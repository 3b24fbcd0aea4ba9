# For an app with the id `orders`. Run it with HOST=127.0.0.1, so that only its sidecar reaches it.
apiVersion: dapr.io/v2alpha1
kind: Subscription
metadata:
  name: orders
spec:
  pubsubname: pubsub
  topic: orders
  routes:
    default: /events
  deadLetterTopic: orders-dlq
scopes: [orders]
---
# Without this, the first failure goes straight to the dead-letter topic.
apiVersion: dapr.io/v1alpha1
kind: Resiliency
metadata:
  name: orders
scopes: [orders]
spec:
  policies:
    retries:
      events:
        policy: exponential
        maxInterval: 60s
        maxRetries: 5
  targets:
    components:
      pubsub:
        inbound:
          retry: events
---
# Redis keeps the dead-letter topic's stream even while nobody subscribes to it; RabbitMQ does not.
apiVersion: dapr.io/v1alpha1
kind: Component
metadata:
  name: pubsub
spec:
  type: pubsub.redis
  version: v1
  metadata:
    - name: redisHost
      value: redis:6379
    - name: processingTimeout
      value: 10m # Longer than all the retries, so that the event is not claimed meanwhile.
