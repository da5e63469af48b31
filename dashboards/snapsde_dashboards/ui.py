"""The MLflow UI on a sweep's store, for this machine only."""

import os
import socket
import threading
import warnings
import webbrowser
from collections.abc import Callable
from pathlib import Path
from typing import Any

from snapsde import InputError
from snapsde_dashboards import store

CLOSED = ("/mlflow/assistant", "/3.0/jobs")
"""Parts of the server that run commands on this host. MLflow has no switch for the assistant."""


def serve(out: Path, port: int, browser: bool, announce: Callable[[str], None]) -> None:
    """Serves until interrupted."""
    uri = store.store_uri(out)
    if uri.startswith("http"):
        raise InputError("MLFLOW_TRACKING_URI names a tracking server, which has its own UI. Open that address.")
    studies = store.studies(store.client(out))[:1]
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise InputError(f"Cannot listen on port {port}: {error.strerror}. Choose another with --port.") from error
    os.environ.update(
        _MLFLOW_SERVER_FILE_STORE=uri,
        _MLFLOW_SERVER_ARTIFACT_ROOT=str(out / ".artifacts"),
        MLFLOW_SERVER_ALLOWED_HOSTS=f"127.0.0.1:{port},localhost:{port}",
        MLFLOW_ENABLE_AI_GATEWAY="false",
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    )
    warnings.filterwarnings("ignore", message="starlette.middleware.wsgi")  # Addressed to MLflow, not to its users.
    import uvicorn
    from mlflow.server.fastapi_app import create_fastapi_app  # It reads those settings as it is imported.
    from starlette.responses import PlainTextResponse

    server = create_fastapi_app()

    async def app(scope: Any, receive: Any, send: Any) -> None:
        closed = any(part in scope.get("path", "") for part in CLOSED)
        await (PlainTextResponse("Turned off by snapsde.", 404) if closed else server)(scope, receive, send)

    # The UI's own first page is for language models, and shows no runs.
    page = "".join(f"/{study.experiment_id}/runs?workflowType=machine_learning" for study in studies)
    url = f"http://127.0.0.1:{port}/#/experiments{page}"
    announce(f"The MLflow UI is at {url} (Ctrl-C ends it)")
    if browser:
        threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
    uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off")).run([listener])
