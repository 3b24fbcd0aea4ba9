"""Vendors' programs, which `make tools` installs."""

import json
import os
import subprocess
import sys
import time

from . import ROOT, missing


def installed(path):
    return (
        ROOT / path if (ROOT / path).exists() else missing(f"{path}, which `make tools` installs,")
    )


def run(*command, cwd=None, env=None):
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def terraform(folder, *arguments):
    env = {"CHECKPOINT_DISABLE": "1", "NO_GCE_CHECK": "true"}
    program = installed(".venv-terraform/bin/terraform")
    if not (folder / ".terraform").exists():
        run(
            program,
            "init",
            f"-plugin-dir={installed('.venv-terraform/plugins')}",
            cwd=folder,
            env=env,
        )
    return run(program, *arguments, "-no-color", cwd=folder, env=env)


def sam(folder, *arguments):
    (home := folder / ".sam-home").mkdir(exist_ok=True)
    # With a recent check on record, it does not ask PyPI for a newer version.
    (home / "metadata.json").write_text(json.dumps({"lastVersionCheck": time.time()}))
    path = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"
    env = {"SAM_CLI_TELEMETRY": "0", "__SAM_CLI_APP_DIR": str(home), "PATH": path}
    return run(installed(".venv-sam/bin/sam"), *arguments, cwd=folder, env=env)


def node(script, *arguments):
    folder = installed(".venv-node/node_modules").parent
    return run("node", "--input-type=module", "-e", script, *arguments, cwd=folder)
