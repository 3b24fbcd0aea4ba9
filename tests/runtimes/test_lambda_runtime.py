"""From an empty folder to a zip, which runs under AWS's runtime client, fed from moto."""

import asyncio
import http.server
import json
import os
import queue
import shutil
import subprocess
import sys
import threading
import time
import uuid

import boto3
import pytest

from eventsource_fn.runtimes.aws.payloads import sqs_record
from tests.support import ROOT, missing
from tests.support.buses import SqsBus
from tests.support.servers import HOST
from tests.support.tools import run

FAILING = """
@app.handler
def charge_card(event: OrderPlaced) -> None:
    if event.order_id == "poison":
        raise ConnectionError("the bank did not answer")
"""
# What Lambda's runtime has: its client, and boto3.
IN_THE_RUNTIME = (
    *("awslambdaric", "runtime_client", "simplejson", "snapshot_restore"),
    *("boto3", "botocore", "dateutil", "jmespath", "s3transfer", "six", "urllib3"),
)


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    """With this package installed from a wheel, in an environment that has nothing else."""
    home, version = tmp_path_factory.mktemp("newcomer"), f"3.{sys.version_info.minor}"
    pip, program = (sys.executable, "-m", "pip"), home / "env/bin/eventsource-fn"
    run(*pip, "wheel", "--no-deps", "--wheel-dir", home, ROOT)
    run(sys.executable, "-m", "venv", home / "env")
    run(*pip, "--python", home / "env/bin/python", "install", "--no-compile", *home.glob("*.whl"))
    run(program, "init", project := home / "shop")
    with (project / "app.py").open("a") as file:
        file.write(FAILING)
    run(program, "generate", "app.py", "--target", "sam", "--output", "template.yaml", cwd=project)
    run(program, "check", "app.py", "--template", "template.yaml", "--strict", cwd=project)
    run(program, "build", "app.py", "--output", "f.zip", "--python-version", version, cwd=project)
    shutil.unpack_archive(project / "f.zip", home / "task")
    return home / "task"


class RuntimeApi(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        payload = json.dumps(self.server.events.get()).encode()
        self.send_response(200)
        self.send_header("Lambda-Runtime-Aws-Request-Id", str(uuid.uuid4()))
        self.send_header("Lambda-Runtime-Deadline-Ms", str(int(time.time() * 1000) + 60_000))
        self.send_header(
            "Lambda-Runtime-Invoked-Function-Arn", "arn:aws:lambda:us-east-1:1:function:f"
        )
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(payload)))
        self.end_headers()
        self.wfile.write(payload)

    def do_POST(self):
        answer = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(202)
        self.end_headers()
        self.server.answers.put((self.path.rpartition("/")[2], answer))

    def log_message(self, *_):
        pass


@pytest.fixture
def function(artifact, moto, tmp_path):
    try:
        import awslambdaric
    except ImportError:
        missing("awslambdaric")
    site = os.path.dirname(awslambdaric.__path__[0])
    for name in os.listdir(site):
        if name.startswith(IN_THE_RUNTIME):
            (tmp_path / name).symlink_to(os.path.join(site, name))
    server = http.server.ThreadingHTTPServer((HOST, 0), RuntimeApi)
    server.events, server.answers = queue.Queue(), queue.Queue()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    source, emitted = SqsBus("sqs", visibility=0, max_receives=8), SqsBus("sqs")
    env = os.environ | {
        "AWS_LAMBDA_RUNTIME_API": f"{HOST}:{server.server_port}",
        "PYTHONPATH": str(tmp_path),
        "EVENTSOURCE_FN_PARTIAL_BATCH": "sqs",
        "EVENTSOURCE_FN_DEAD_LETTERS": f"sqs://{source.dlq_name}",
        "EVENTSOURCE_FN_EMIT_TO": emitted.url,
    }

    def invoke(payload):
        server.events.put(payload)
        return server.answers.get(timeout=90)

    command = [sys.executable, "-S", "-m", "awslambdaric", "handler.handler"]
    with subprocess.Popen(command, cwd=artifact, env=env) as process:
        yield invoke, source, emitted
        process.kill()
    server.shutdown()
    server.server_close()


def test_a_poison_message_ends_in_the_dlq_and_its_neighbours_run_once(function):
    invoke, source, emitted = function
    sqs = boto3.client("sqs")
    for name in ("a", "poison", "b"):
        event = {"event_type": "OrderPlaced", "event_id": name, "order_id": name, "total": 1}
        sqs.send_message(QueueUrl=source.queue_url, MessageBody=json.dumps(event))
    errors = []
    while messages := source.receive():
        records = [
            sqs_record(
                m["Body"],
                m["MessageId"],
                source.name,
                m["Attributes"]["ApproximateReceiveCount"],
                None,
            )
            for m in messages
        ]
        kind, answer = invoke({"Records": records})
        if kind == "error":
            errors.append(answer)
            continue
        failed = [item["itemIdentifier"] for item in answer["batchItemFailures"]]
        for message in messages:
            if message["MessageId"] not in failed:
                sqs.delete_message(
                    QueueUrl=source.queue_url, ReceiptHandle=message["ReceiptHandle"]
                )

    assert [error["errorType"] for error in errors] == ["HandlerDispatchError"] * 2
    assert "charge_card: ConnectionError: the bank did not answer" in errors[0]["errorMessage"]
    (letter,) = asyncio.run(source.dead_letters("shop"))
    assert (letter.event_id, letter.error_type, letter.attempts) == ("poison", "ConnectionError", 4)
    accepted = [json.loads(each["Body"])["order_id"] for each in emitted.receive()]
    assert sorted(accepted) == ["a", "b"] + ["poison"] * 4  # Its other handler succeeds each time.
