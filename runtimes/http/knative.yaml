# Needs Knative's Kafka broker, since the default in-memory channel loses events, and a Secret
# `orders` whose key `emit-to` is the URL for ctx.emit.
apiVersion: serving.knative.dev/v1
kind: Service
metadata:
  name: orders
  labels:
    networking.knative.dev/visibility: cluster-local
spec:
  template:
    spec:
      timeoutSeconds: 60
      containers:
        - image: orders # Push the image, and name it here.
          readinessProbe:
            httpGet:
              path: /health
          env:
            - name: EVENTSOURCE_FN_TIMEOUT
              value: "60" # As timeoutSeconds. The Kafka broker's dispatcher waits for up to 600 s.
            - name: EVENTSOURCE_FN_EMIT_TO
              valueFrom:
                secretKeyRef: { name: orders, key: emit-to }
---
apiVersion: eventing.knative.dev/v1
kind: Broker
metadata:
  name: orders
  annotations:
    eventing.knative.dev/broker.class: Kafka
spec:
  config:
    apiVersion: v1
    kind: ConfigMap
    name: kafka-broker-config
    namespace: knative-eventing
---
apiVersion: eventing.knative.dev/v1
kind: Trigger
metadata:
  name: orders
spec:
  broker: orders
  subscriber:
    ref: { apiVersion: serving.knative.dev/v1, kind: Service, name: orders }
  delivery:
    retry: 5
    backoffPolicy: exponential
    backoffDelay: PT1S
    deadLetterSink:
      ref: { apiVersion: eventing.knative.dev/v1alpha1, kind: KafkaSink, name: orders-dlq }
---
apiVersion: eventing.knative.dev/v1alpha1
kind: KafkaSink
metadata:
  name: orders-dlq
spec:
  topic: orders-dlq
  numPartitions: 1
  replicationFactor: 3
  bootstrapServers: [my-cluster-kafka-bootstrap.kafka:9092]
