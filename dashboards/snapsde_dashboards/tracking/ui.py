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
from snapsde_dashboards.tracking import saved_view, store

CLOSED = ("/mlflow/assistant", "/3.0/jobs")
"""Parts of the server that run commands on this host. MLflow has no switch for the assistant."""
ENTRANCE = "/snapsde"
_ENTERING = """<script>
localStorage.setItem("mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", "true");
location.replace("/" + location.hash);
</script>"""
"""Otherwise the assistant's panel, which cannot work here, opens over a third of the page."""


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
    from starlette.responses import HTMLResponse, PlainTextResponse

    server = create_fastapi_app()

    async def app(scope: Any, receive: Any, send: Any) -> None:
        closed = any(part in scope.get("path", "") for part in CLOSED)
        page = HTMLResponse(_ENTERING) if scope.get("path") == ENTRANCE else server
        await (PlainTextResponse("Turned off by snapsde.", 404) if closed else page)(scope, receive, send)

    # The UI's own first page is for language models, and shows no runs.
    view = f"runs?workflowType=machine_learning&viewStateShareKey={saved_view.NAME}"
    url = f"http://127.0.0.1:{port}{ENTRANCE}#/experiments" + "".join(
        f"/{each.experiment_id}/{view}" for each in studies
    )
    announce(f"The MLflow UI is at {url} (Ctrl-C ends it)")
    if browser:
        threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
    uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off")).run([listener])
