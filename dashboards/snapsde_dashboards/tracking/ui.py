"""The MLflow UI on a sweep's store, for this machine only, and behind a password."""

import json
import os
import secrets
import socket
import tempfile
import threading
import warnings
import webbrowser
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from snapsde import InputError
from snapsde_dashboards.tracking import saved_view, store
from snapsde_dashboards.tracking.reader import ARTIFACTS

CLOSED = ("/mlflow/assistant", "/3.0/jobs")
"""Parts of the server that run commands on this host. MLflow has no switch for the assistant."""
USER, SHORTEST_PASSWORD = "snapsde", 12
ENTRANCE = "/snapsde"
_ENTERING = """<script>
localStorage.setItem("mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", "true");
location.replace(location.origin + "/" + location.hash);
</script>"""
"""Otherwise the assistant's panel, which cannot work here, opens over a third of the page. And the browser,
which now has the password, must drop it from the address, or it would refuse the page's own requests."""
_ACCOUNTS = """[mlflow]
default_permission = NO_PERMISSIONS
database_uri = {}
auth_cache_ttl_seconds = 3600
"""
"""Without the cache, each request takes 0.14 s to check its password."""


def serve(out: Path, port: int, browser: bool, announce: Callable[[str], None]) -> None:
    """Serves until interrupted."""
    uri = store.store_uri(out)
    if uri.startswith("http"):
        raise InputError("MLFLOW_TRACKING_URI names a tracking server, which has its own UI. Open that address.")
    studies = store.studies(store.client(out))[:1]
    password = os.environ.get("MLFLOW_AUTH_ADMIN_PASSWORD") or secrets.token_hex(16)
    if len(password) < SHORTEST_PASSWORD:
        raise InputError(f"MLFLOW_AUTH_ADMIN_PASSWORD must have at least {SHORTEST_PASSWORD} characters.")
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise InputError(f"Cannot listen on port {port}: {error.strerror}. Choose another with --port.") from error
    with tempfile.TemporaryDirectory(prefix="snapsde") as private:
        accounts = store.sqlite_uri(Path(private, "accounts.db"))
        Path(private, "accounts.ini").write_text(_ACCOUNTS.format(accounts.replace("%", "%%")))
        os.environ.update(
            _MLFLOW_SERVER_FILE_STORE=uri,
            _MLFLOW_SERVER_ARTIFACT_ROOT=str(out / ARTIFACTS),
            _MLFLOW_SGI_NAME="uvicorn",
            MLFLOW_SERVER_ALLOWED_HOSTS=f"127.0.0.1:{port},localhost:{port}",
            MLFLOW_ENABLE_AI_GATEWAY="false",
            MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
            MLFLOW_AUTH_CONFIG_PATH=f"{private}/accounts.ini",
            MLFLOW_AUTH_ADMIN_USERNAME=USER,
            MLFLOW_AUTH_ADMIN_PASSWORD=password,
            MLFLOW_FLASK_SERVER_SECRET_KEY=secrets.token_hex(32),
        )
        server = _server()
        # The UI's own first page is for language models, and shows no runs.
        view = f"runs?workflowType=machine_learning&viewStateShareKey={saved_view.NAME}"
        url = f"http://{USER}:{quote(password, safe='')}@127.0.0.1:{port}{ENTRANCE}#/experiments"
        url += "".join(f"/{each.experiment_id}/{view}" for each in studies)
        announce(f"The MLflow UI is at {url} (Ctrl-C ends it)")
        announce(f"If asked, the user is {USER} and the password is {password}")
        if browser:  # By way of a private file, since other users can read a process's arguments.
            (page := Path(private, "open.html")).write_text(f"<script>location.replace({json.dumps(url)})</script>")
            threading.Thread(target=webbrowser.open, args=[page.as_uri()], daemon=True).start()
        server.run([listener])


def _server() -> Any:
    """With MLflow's own basic authentication. It reads its settings as it is imported."""
    warnings.filterwarnings("ignore", message="starlette.middleware.wsgi")  # Addressed to MLflow, not to its users.
    import uvicorn
    from mlflow.server import app as pages
    from mlflow.server.auth import create_app
    from starlette.responses import PlainTextResponse

    pages.add_url_rule(ENTRANCE, "entrance", lambda: _ENTERING)
    mlflow, refusal = create_app(pages), PlainTextResponse("Turned off by snapsde.", 404)

    async def app(scope: Any, receive: Any, send: Any) -> None:
        await (refusal if any(part in scope.get("path", "") for part in CLOSED) else mlflow)(scope, receive, send)

    return uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off"))
