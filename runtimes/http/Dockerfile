# From the project's root: docker build -f runtimes/http/Dockerfile -t orders .
FROM python:3.14-slim
WORKDIR /app
COPY pyproject.toml README.md /src/
COPY eventsource_fn /src/eventsource_fn
RUN pip install --no-cache-dir '/src[redis,rabbitmq,kafka,http]' uvicorn
COPY examples/orders.py examples/
COPY runtimes/http/main.py .
USER 65534
ENV HOST=0.0.0.0 PORT=8080
CMD ["sh", "-c", "exec uvicorn main:asgi --host $HOST --port $PORT --no-access-log"]
