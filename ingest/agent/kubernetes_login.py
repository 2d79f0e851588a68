"""A kubeconfig's `exec` plugin. lightkube's own refuses version 1, and tells a plugin nothing."""

import json
import os
import threading
from collections.abc import Generator

import httpx2
from lightkube.config.models import UserExec

from flopledger.ingest.agent.commands import output_of
from flopledger.ingest.agent.state import AgentError

_PLUGIN_TIMEOUT_S = 120


class PluginToken(httpx2.Auth):
    def __init__(self, plugin: UserExec, program: str) -> None:
        self._plugin, self._program = plugin, program
        self._token = ""
        self._lock = threading.Lock()

    def auth_flow(
        self, request: httpx2.Request
    ) -> Generator[httpx2.Request, httpx2.Response, None]:
        token = self._other_than("")
        request.headers["Authorization"] = f"Bearer {token}"
        if (yield request).status_code == 401:
            request.headers["Authorization"] = f"Bearer {self._other_than(token)}"
            yield request

    def _other_than(self, refused: str) -> str:
        """Each kind is watched by a thread, and one run of the plugin serves them all."""
        with self._lock:
            if self._token == refused:
                self._token = self._ask()
            return self._token

    def _ask(self) -> str:
        plugin = self._plugin
        wish = {"apiVersion": plugin.apiVersion, "kind": "ExecCredential"}
        environment = {
            **os.environ,
            **{one.name: one.value for one in plugin.env or ()},
            "KUBERNETES_EXEC_INFO": json.dumps(wish | {"spec": {"interactive": False}}),
        }
        answer = output_of([self._program, *(plugin.args or ())], _PLUGIN_TIMEOUT_S, environment)
        try:
            token = json.loads(answer)["status"]["token"].strip()
        except (ValueError, KeyError, TypeError, AttributeError):
            token = ""
        if not (token and token.isascii() and token.isprintable()):
            raise AgentError(
                f"{plugin.command} gave no token. A plugin that gives a client certificate is "
                "not supported; use a service account's token"
            )
        return str(token)
