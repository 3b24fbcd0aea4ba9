"""Throwaway servers on loopback."""

import glob
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import types
from contextlib import contextmanager, suppress
from pathlib import Path

import trustme

from . import missing
from .tools import installed

HOST = "127.0.0.1"

# `make test-slow` names conda environments here, to run the broker tests on other servers.
VALKEY = os.environ.get("EVENTSOURCE_FN_TEST_VALKEY")
RABBITMQ_4 = os.environ.get("EVENTSOURCE_FN_TEST_RABBITMQ_4")


def free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def replies(port, greeting=b"", expected=b""):
    with suppress(OSError), socket.create_connection((HOST, port), timeout=2) as connection:
        connection.sendall(greeting)
        return not greeting or connection.recv(100).startswith(expected)
    return False


def make_certificates(folder):
    authority = trustme.CA()
    files = types.SimpleNamespace(ca=folder / "ca.pem", server=folder / "server.pem")
    authority.cert_pem.write_to_path(files.ca)
    authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(files.server)
    return files


class Server:
    """A process group of our own, which can be stopped and started again on the same data."""

    def __init__(self, command, folder, is_ready, env=None):
        self.command, self.folder, self.is_ready, self.env = command, folder, is_ready, env
        self.log = folder / f"{os.path.basename(command[0])}.log"

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command,
                cwd=self.folder,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        deadline = time.monotonic() + 120
        while not self.is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(
                    f"{self.command[0]} did not start:\n{self.log.read_text()[-3000:]}"
                )
            time.sleep(0.05)
        return self

    def stop(self, how=signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, how)
        self.process.wait()

    def restart(self):
        self.stop(signal.SIGTERM)
        self.stop()
        self.start()

    __enter__ = start

    def __exit__(self, *_):
        self.stop()


def program(name, path=None):
    return shutil.which(name, path=path) or shutil.which(name) or missing(name)


class Redis(Server):
    def __init__(self, folder, *options, config=None):
        folder.mkdir(exist_ok=True)
        self.port = free_port()
        self.url = f"redis://{HOST}:{self.port}"
        command = [f"{VALKEY}/bin/valkey-server" if VALKEY else program("redis-server")]
        if config:
            (folder / "redis.conf").write_text(config)
            command.append(folder / "redis.conf")
        command += ["--bind", HOST, "--port", str(self.port), *map(str, options)]
        command += ["--save", ""] * ("--sentinel" not in options)

        def is_ready():
            return replies(self.port, b"PING\r\n", (b"+PONG", b"-NOAUTH"))

        super().__init__(command, folder, is_ready)


class RabbitMQ(Server):
    def __init__(self, folder, certificates):
        # The one on Debian's PATH is a wrapper that runs the system's node.
        scripts = f"{RABBITMQ_4}/lib/rabbitmq/sbin" if RABBITMQ_4 else "/usr/lib/rabbitmq/bin"
        path = f"{RABBITMQ_4}/lib/erlang/bin:" * bool(RABBITMQ_4) + os.environ["PATH"]
        script = program("rabbitmq-server", scripts)
        self.port, self.tls_port, mapper_port = free_port(), free_port(), free_port()
        self.url = f"amqp://guest:guest@{HOST}:{self.port}/"
        (folder / "rabbit.conf").write_text(
            f"listeners.tcp.default = {HOST}:{self.port}\n"
            f"listeners.ssl.default = {HOST}:{self.tls_port}\n"
            f"ssl_options.certfile = {certificates.server}\n"
            f"ssl_options.keyfile = {certificates.server}\n"
            "ssl_options.verify = verify_none\n"
            "max_message_size = 16777216\n"  # the default from version 4 on
            + "default_queue_type = quorum\n"
            * bool(RABBITMQ_4)
        )
        # How soon a delay queue offers a refused message again; three minutes by default.
        (folder / "advanced.config").write_text(
            "[{rabbit, [{dead_letter_worker_publisher_confirm_timeout, 500}]}]."
        )
        (folder / "plugins").write_text("[].")
        settings = {
            "NODENAME": f"test{self.port}@localhost",
            "DIST_PORT": free_port(),
            "CONF_ENV_FILE": os.devnull,
            "CONFIG_FILE": folder / "rabbit.conf",
            "CONFIG_FILES": folder / "none",
            "ADVANCED_CONFIG_FILE": folder / "advanced.config",
            "ENABLED_PLUGINS_FILE": folder / "plugins",
            "MNESIA_BASE": folder / "data",
            "LOG_BASE": folder,
            "LOGS": "-",
            "SCHEDULER_BIND_TYPE": "u",
        }
        env = {f"RABBITMQ_{name}": str(value) for name, value in settings.items()} | {
            "PATH": path,
            "HOME": str(folder),
            "LANG": "C.UTF-8",
            "ERL_EPMD_PORT": str(mapper_port),
            "ERL_AFLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
        }
        mapper = [program("epmd", path), "-address", HOST, "-port", str(mapper_port)]
        self.mapper = Server(mapper, folder, lambda: replies(mapper_port), env)

        def is_ready():
            return replies(self.port, b"AMQP\0\0\x09\x01", b"\x01") and replies(self.tls_port)

        super().__init__([script], folder, is_ready, env)
        self._control = program("rabbitmqctl", scripts)

    def control(self, *arguments):
        subprocess.run([self._control, *arguments], env=self.env, check=True, capture_output=True)

    def __enter__(self):
        self.mapper.start()
        try:
            return self.start()
        except BaseException:
            self.mapper.stop()
            raise

    def __exit__(self, *_):
        self.stop()
        self.mapper.stop()


class Moto(Server):
    def __init__(self, folder):
        port = free_port()
        self.url = f"http://{HOST}:{port}"
        command = [sys.executable, "-m", "moto.server", "-H", HOST, "-p", str(port)]
        super().__init__(command, folder, lambda: replies(port))


def google_emulator(name, folder):
    """`pubsub` or `firestore`, as the Google Cloud CLI ships it."""
    platform = Path(program("gcloud")).resolve().parents[1] / "platform"
    path, *arguments = {
        "pubsub": ["pubsub-emulator/bin/cloud-pubsub-emulator"],
        "firestore": ["cloud-firestore-emulator/cloud_firestore_emulator", "start"],
    }[name]
    if not (platform / path).exists():
        missing(f"gcloud's {name} emulator")
    port = free_port()
    command = [str(platform / path), *arguments, f"--host={HOST}", f"--port={port}"]
    env = os.environ | {"JAVA_TOOL_OPTIONS": "-Xmx1g -XX:+UseSerialGC -XX:TieredStopAtLevel=1"}
    server = Server(command, folder, lambda: replies(port), env)
    server.address = f"{HOST}:{port}"
    return server


def azurite(service, folder):
    """`queue` or `table`."""
    main, port = (
        installed(f".venv-node/node_modules/azurite/dist/src/{service}/main.js"),
        free_port(),
    )
    command = [
        program("node"),
        str(main),
        "--disableTelemetry",
        "--inMemoryPersistence",
        "--silent",
    ]
    command += [f"--{service}Host", HOST, f"--{service}Port", str(port)]
    env = os.environ | {"AZURITE_ACCOUNTS": "dummy:ZHVtbXk="}
    server = Server(command, folder, lambda: replies(port), env)
    server.endpoint = f"{service.title()}Endpoint=http://{HOST}:{port}/dummy"
    return server


@contextmanager
def postgres():
    """Its SQLAlchemy URL."""
    path = os.pathsep.join(glob.glob("/usr/lib/postgresql/*/bin"))
    # It refuses to run as root.
    user = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"] * (os.getuid() == 0)
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o777)
        data, port = f"{name}/data", free_port()
        create = [*user, program("initdb", path), "-N", "-Atrust", "-Utest", data]
        subprocess.run(create, cwd=name, check=True, capture_output=True)
        serve = [*user, program("postgres", path), "-F", f"-D{data}", f"-h{HOST}", f"-p{port}"]
        ask = [program("pg_isready", path), "-q", f"-h{HOST}", f"-p{port}"]
        with Server([*serve, f"-k{data}"], Path(name), lambda: not subprocess.call(ask)) as server:
            yield f"postgresql+pg8000://test@{HOST}:{port}/postgres"
            server.stop(signal.SIGQUIT)  # Its children have process groups of their own.
