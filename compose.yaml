# The three brokers, for development, on loopback only:
#   redis://localhost:6379   amqp://guest:guest@localhost:5672/   kafka://localhost:9092
services:
  redis:
    image: redis:7
    command: redis-server --appendonly yes
    ports: ["127.0.0.1:6379:6379"]
  rabbitmq:
    image: rabbitmq:4
    ports: ["127.0.0.1:5672:5672"]
  kafka:
    image: apache/kafka:4.0.0
    ports: ["127.0.0.1:9092:9092"]
