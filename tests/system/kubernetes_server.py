"""A real API server with RBAC, on loopback. No controller, scheduler or kubelet runs."""

import json
import secrets
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import requests

from daemons import daemon, free_ports, program, wait_for


@dataclass
class ApiServer:
    url: str
    folder: Path
    admin_token: str

    @property
    def ca_file(self):
        return self.folder / "certs" / "apiserver.crt"

    def request(self, method, path, body=None, token=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        return requests.request(
            method,
            self.url + path,
            data=None if body is None else json.dumps(body),
            headers={
                "Authorization": f"Bearer {token or self.admin_token}",
                "Content-Type": f"application/{kind}",
            },
            verify=str(self.ca_file),
            timeout=60,
        )

    def call(self, method, path, body=None):
        response = self.request(method, path, body)
        assert response.ok, response.text
        return response.json()

    def kubeconfig(self, token=None):
        """A file that logs in with `token`, or as the administrator."""
        cluster = {"server": self.url, "certificate-authority": str(self.ca_file)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token or self.admin_token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        path = self.folder / f"kubeconfig-{secrets.token_hex(4)}"
        path.write_text(json.dumps(config))
        return path

    def kubectl(self, *arguments, stdin=None):
        """Run it as the administrator, and return the finished process."""
        command = [program("kubectl", "install-kubernetes"), "--kubeconfig", self.kubeconfig()]
        command += ["--cache-dir", self.folder / "kubectl", *arguments]
        return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120)

    def token_of(self, namespace, service_account):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{service_account}/token"
        return self.call("POST", path, {"spec": {}})["status"]["token"]

    def is_ready(self):
        try:
            return self.request("GET", "/readyz").ok
        except OSError:
            return False


@contextmanager
def api_server(folder):
    etcd, apiserver = (program(name, "install-kubernetes") for name in ("etcd", "kube-apiserver"))
    client_port, peer_port, port = free_ports(3)
    client_url, peer_url = (f"http://127.0.0.1:{n}" for n in (client_port, peer_port))
    server = ApiServer(f"https://127.0.0.1:{port}", folder, secrets.token_hex(16))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokens.csv").write_text(f"{server.admin_token},admin,1,system:masters\n")
    key = folder / "accounts.key"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    etcd_command = [
        etcd,
        f"--data-dir={folder / 'etcd'}",
        f"--listen-client-urls={client_url}",
        f"--advertise-client-urls={client_url}",
        f"--listen-peer-urls={peer_url}",
        f"--initial-advertise-peer-urls={peer_url}",
        f"--initial-cluster=default={peer_url}",
    ]
    api_command = [
        apiserver,
        f"--etcd-servers={client_url}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        f"--cert-dir={folder / 'certs'}",
        f"--token-auth-file={folder / 'tokens.csv'}",
        "--authorization-mode=RBAC",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        f"--service-account-issuer={server.url}",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--allow-privileged",
        # These wait for controllers to make a default account and to lift a new node's taint.
        "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
    ]
    with daemon(etcd_command, folder / "etcd.log"), daemon(api_command, folder / "api.log"):
        wait_for("the API server", server.is_ready)
        yield server
