"""The compose file and the manifests, as their own tools read them. No container is run."""

import json
import re
import subprocess
import tomllib

import pytest
import yaml

from flopledger.app.cli import main

from collector_node import CONFIGS, otelcol
from daemons import program
from kubernetes_server import api_server
from support import ROOT

pytestmark = pytest.mark.system
MANIFESTS = ROOT / "deploy" / "kubernetes"
SECRETS = ("CLICKHOUSE_PASSWORD", "FLOPLEDGER_WRITE_TOKEN", "FLOPLEDGER_READ_TOKEN")
SETTINGS = {name: f"value-of-{name}" for name in SECRETS} | {"FLOPLEDGER_NODE": "gpu-1"}
COLLECTOR_RELEASE = re.search(
    r"filelogreceiver v(\S+)", (ROOT / "tests/system/collector/go.mod").read_text()
)[1]


def compose_config(tmp_path, settings, *flags):
    env_file = tmp_path / ".env"
    env_file.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    command = [program("docker-compose", "install-collector"), "--env-file", env_file, *flags]
    command += ["--file", ROOT / "docker-compose.yml", "config", "--format", "json"]
    return subprocess.run(command, env={"HOME": tmp_path}, capture_output=True, text=True)


def check_collector(image, arguments, env):
    assert image == f"otel/opentelemetry-collector-contrib:{COLLECTOR_RELEASE}"
    known = re.findall(r"\$\{env:(\w+)", "".join(p.read_text() for p in CONFIGS.glob("*.yaml")))
    assert {name for name in env if name.startswith("FLOPLEDGER_")} <= set(known)
    here = [word.replace("/etc/flopledger", str(CONFIGS)) for word in arguments]
    checked = otelcol("validate", *here, env=env)
    assert checked.returncode == 0, checked.stderr


def check_service(arguments, env):
    (name,) = arguments
    assert set(env) <= {parameter.envvar for parameter in main.commands[name].params}


def test_the_compose_file(tmp_path):
    plain = compose_config(tmp_path, SETTINGS)
    assert (plain.returncode, plain.stderr) == (0, "")
    always = json.loads(plain.stdout)["services"]
    assert set(always) == {"clickhouse", "flopledger", "collector", "trimmer"}
    services = json.loads(compose_config(tmp_path, SETTINGS, "--profile=demo").stdout)["services"]
    assert set(services) - set(always) == {"demo-node", "demo-collector"}
    for name, service in services.items():
        assert re.search(r":\d+\.\d+", service["image"]), name
        assert service["volumes"], name
        assert "healthcheck" in service or name == "trimmer"
        assert {port["host_ip"] for port in service.get("ports", [])} <= {"127.0.0.1"}
    for one in (services["collector"], services["demo-collector"]):
        check_collector(one["image"], one["command"], one["environment"])
    check_service(services["flopledger"]["command"], services["flopledger"]["environment"])


@pytest.mark.parametrize("name", SECRETS)
def test_no_secret_has_a_default(tmp_path, name):
    refused = compose_config(tmp_path, SETTINGS | {name: ""})
    assert refused.returncode != 0
    assert name in refused.stderr


def test_the_api_server_accepts_the_manifests_and_their_pods(tmp_path):
    with api_server(tmp_path) as server:
        server.call("POST", "/api/v1/namespaces", {"metadata": {"name": "gpu-operator"}})
        for path in (MANIFESTS / "namespace.yaml", MANIFESTS):
            flags = "--validate=strict", "--warnings-as-errors", "--filename", path
            applied = server.kubectl("apply", *flags)
            assert applied.returncode == 0, applied.stderr
        workloads = "/apis/apps/v1/namespaces/flopledger"
        service = server.call("GET", f"{workloads}/statefulsets/flopledger")["spec"]
        nodes = server.call("GET", f"{workloads}/daemonsets/flopledger-collector")["spec"]
        # No controller runs, and admission judges pods, not their templates.
        for name, spec in (("service", service), ("collector", nodes)):
            pod = spec["template"]
            pod["metadata"]["name"] = name
            for claim in spec.get("volumeClaimTemplates", []):
                source = {"persistentVolumeClaim": {"claimName": "claim"}}
                pod["spec"]["volumes"].append({"name": claim["metadata"]["name"], **source})
            server.call("POST", "/api/v1/namespaces/flopledger/pods", pod)


def first_container(file, kind):
    documents = yaml.safe_load_all((MANIFESTS / file).read_text())
    (workload,) = (one for one in documents if one["kind"] == kind)
    container = workload["spec"]["template"]["spec"]["containers"][0]
    return container, {one["name"]: one.get("value", "set") for one in container["env"]}


def test_the_programs_know_the_manifests_settings():
    collector, env = first_container("collector.yaml", "DaemonSet")
    check_collector(collector["image"], collector["args"], env)
    service, env = first_container("service.yaml", "StatefulSet")
    check_service(service["args"], env)
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    files = [ROOT / "docker-compose.yml", *MANIFESTS.iterdir()]
    tags = re.findall(r"image: flopledger:(\S+)", "".join(file.read_text() for file in files))
    assert set(tags) == {version}
