"""A sweep from Python. It runs in a process of its own, since Ray and MLflow read their settings only once."""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snapsde.errors import InputError
from snapsde_cluster.nodes import ClusterError
from snapsde_sweeps import config

if TYPE_CHECKING:
    import pandas as pd


def run(study: str | Path | Mapping[str, Any], **overrides: Any) -> "pd.DataFrame":
    """Runs a study's missing trials, prints their progress, and returns the table of all its trials.

    `study` is a built-in one's name, a YAML file, or a mapping with a file's keys. The `overrides` are the command's,
    as in `budget="quick"`, `grid={"seed": range(3)}` or `**{"trial.n": 500}`. A trial that fails has that `status`.
    """
    typed = [f"{key}={json.dumps(value, default=_plain, ensure_ascii=False)}" for key, value in overrides.items()]
    written = config.read(json.loads(json.dumps(study, default=_plain)), typed)
    with tempfile.TemporaryDirectory() as folder:
        (mail := Path(folder, "mail")).write_bytes(pickle.dumps(written))
        with subprocess.Popen(
            [sys.executable, "-u", "-P", "-c", f"from {__name__} import serve; serve()", mail],
            env=os.environ | {"PYTHONIOENCODING": "utf-8", "MPLBACKEND": "agg"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            start_new_session=True,  # So that it is interrupted once, by us.
        ) as sweep:
            assert sweep.stdout
            try:
                for line in sweep.stdout:
                    print(line, end="", flush=True)
            except BaseException:
                sweep.send_signal(signal.SIGINT)
                print(sweep.communicate()[0], end="")
                raise
            sweep.wait()
        if sweep.returncode:
            raise RuntimeError(f"The sweep ended with status {sweep.returncode}. Run it again to go on.")
        if isinstance(result := pickle.loads(mail.read_bytes()), Exception):
            raise result
        return result


def _plain(value: Any) -> Any:
    if hasattr(value, "columns") or hasattr(value, "obs") or hasattr(value, "clouds"):
        raise InputError(
            "A study reads its data from a file, so that a trial can be run again. Save them, and name it."
        )
    if isinstance(value, os.PathLike | Mapping):
        return dict(value) if isinstance(value, Mapping) else os.fspath(value)
    if not (hasattr(value, "tolist") or isinstance(value, Iterable)):
        raise InputError(f"A study holds text, numbers, lists and mappings, not {value!r}.")
    return value.tolist() if hasattr(value, "tolist") else list(value)


def serve() -> None:
    """The sweep's own process. It is interrupted when its input closes, as when the notebook's kernel dies."""
    from snapsde_sweeps import sweep
    from snapsde_sweeps.progress import console
    from snapsde_sweeps.study import expanded

    def watch() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGINT)

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        raise KeyboardInterrupt

    mail = Path(sys.argv[1])
    signal.signal(signal.SIGINT, interrupt)
    threading.Thread(target=watch, daemon=True).start()
    try:
        mail.write_bytes(pickle.dumps(sweep.run(expanded(pickle.loads(mail.read_bytes())), console())))
    except (InputError, ClusterError, OSError) as error:
        mail.write_bytes(pickle.dumps(OSError(str(error)) if isinstance(error, OSError) else error))
    except KeyboardInterrupt:
        sys.exit(130)
