"""List and watch the API server's objects, as plain JSON."""

import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx2
import yaml
from lightkube import ConfigError, KubeConfig
from lightkube.config.client_adapter import Client, ConnectionParams

from flopledger.core.errors import InputError
from flopledger.ingest.agent.kubernetes_login import PluginToken
from flopledger.ingest.agent.state import AgentError
from flopledger.ingest.parsing.json_values import json_object
from flopledger.ingest.schedulers.kubernetes_objects import Object
from flopledger.ingest.schedulers.kubernetes_tracker import Changes

# Each kind's plural, and its API's versions in order of preference.
KINDS = {
    "Job": ("jobs", "apis/batch/v1"),
    "JobSet": ("jobsets", "apis/jobset.x-k8s.io/v1alpha2"),
    "PyTorchJob": ("pytorchjobs", "apis/kubeflow.org/v1"),
    "MPIJob": ("mpijobs", "apis/kubeflow.org/v2beta1", "apis/kubeflow.org/v1"),
    "Workload": ("workloads", "apis/kueue.x-k8s.io/v1beta2", "apis/kueue.x-k8s.io/v1beta1"),
    "Pod": ("pods", "api/v1"),
    "Node": ("nodes", "api/v1"),
}
_PAGE_OBJECTS = 500


class RefusedError(AgentError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"the API server answered {status}: {message[:300]}")
        self.status = status


def _object(answer: str) -> Object:
    try:
        return json_object(answer)
    except InputError as error:
        raise AgentError(f"the answer is not from an API server: {error}") from None


class Api:
    def __init__(self, kubeconfig: Path | None, namespace: str | None) -> None:
        self._namespace = namespace
        try:
            config = KubeConfig.from_file(kubeconfig) if kubeconfig else KubeConfig.from_env()
            current = config.get()
            assert current, "no context is current"
            self._client = Client(current, ConnectionParams(timeout=httpx2.Timeout(60, connect=5)))
            if (user := current.user) and user.exec and not (user.token or user.token_file):
                # A path is relative to the kubeconfig, and a bare name is looked for on PATH.
                name = user.exec.command
                program = Path(current.abs_file(name)).absolute() if "/" in name else name
                self._client.auth = PluginToken(user.exec, str(program))
        except (yaml.YAMLError, KeyError, TypeError, AttributeError, ValueError):
            # The parser's own message would quote the file, which holds credentials.
            raise AgentError("cannot log in to Kubernetes: the kubeconfig is malformed") from None
        except (ConfigError, OSError, ssl.SSLError, AssertionError) as error:
            raise AgentError(f"cannot log in to Kubernetes: {error}") from None

    def _get(self, path: str, **query: Any) -> str:
        try:
            response = self._client.get(path, params=query)
        except (httpx2.HTTPError, ConfigError) as error:
            raise AgentError(f"cannot reach the API server: {error}") from None
        if response.status_code != 200:
            raise RefusedError(response.status_code, response.text.strip())
        return response.text

    def job(self, namespace: str, name: str) -> Object | None:
        try:
            return _object(self._get(f"/apis/batch/v1/namespaces/{namespace}/jobs/{name}"))
        except RefusedError as error:
            if error.status == 404:
                return None
            raise

    def changes(self, kind: str, version: str | None) -> Changes | None:
        """What happened after `version`. None where the kind is not installed."""
        plural, *apis = KINDS[kind]
        scope = f"/namespaces/{self._namespace}" if self._namespace and kind != "Node" else ""
        for api in apis:
            try:
                return self._changes(f"/{api}{scope}/{plural}", version)
            except RefusedError as error:
                if error.status != 404:
                    raise
        return None

    def _changes(self, path: str, version: str | None) -> Changes:
        if version:
            try:
                return self._watch(path, version)
            except RefusedError as error:
                # The version is too old, or too new for a server that was restored.
                if error.status not in (410, 504):
                    raise
        pages = list(self._pages(path))
        listed = [(item, False) for page in pages for item in page["items"] or ()]
        return Changes(listed, pages[0]["metadata"]["resourceVersion"], is_everything=True)

    def _pages(self, path: str) -> Iterator[Object]:
        query = {"limit": _PAGE_OBJECTS}
        while True:
            yield (page := _object(self._get(path, **query)))
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    def _watch(self, path: str, version: str) -> Changes:
        """A short watch replays every change since `version`, and says where to go on from."""
        query = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": 3}
        updates = []
        for line in filter(None, self._get(path, resourceVersion=version, **query).split("\n")):
            change = _object(line)
            changed = change["object"]
            if change["type"] == "ERROR":
                raise RefusedError(changed.get("code", 0), changed.get("message", ""))
            version = changed["metadata"]["resourceVersion"]
            if change["type"] != "BOOKMARK":
                updates.append((changed, change["type"] == "DELETED"))
        return Changes(updates, version, is_everything=False)
