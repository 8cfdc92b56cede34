import json
import math
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from support import ROOT
from support.serving import Client, free_port, needs, process, wait_for

DOCKER = ROOT / "docker"
PROMETHEUS = DOCKER / "prometheus"
PANELS = json.loads((DOCKER / "grafana/dashboards/handhold.json").read_text())["panels"]


def promtool(*arguments, **keywords):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True, **keywords)
    return result.returncode, result.stdout + result.stderr


@needs("promtool")
def test_the_configuration_is_valid_and_each_alert_fires_when_it_should():
    for arguments in (("check", "config", "prometheus.yml"), ("test", "rules", "alerts.test.yml")):
        status, output = promtool(*arguments, cwd=PROMETHEUS)
        assert status == 0, output
    alerts = re.findall(r"alert: (\w+)", (PROMETHEUS / "alerts.yml").read_text())
    assert alerts == re.findall(r"alertname: (\w+)", (PROMETHEUS / "alerts.test.yml").read_text())


@needs("promtool")
def test_metrics_pass_the_linter_and_include_those_that_alerts_use(serve_fake):
    client = serve_fake()
    client.predict()
    text = client.get("/metrics").text
    assert promtool("check", "metrics", input=text) == (0, "")
    used = set(re.findall(r"handhold_\w+", (PROMETHEUS / "alerts.yml").read_text()))
    assert used <= set(re.findall(r"^\w+", text, re.MULTILINE))


@needs("promtool")
def test_the_ready_tile_is_red_unless_every_server_is_ready(tmp_path):
    (tile,) = (panel for panel in PANELS if panel["title"] == "Ready")
    assert tile["fieldConfig"]["defaults"]["thresholds"]["steps"][0] == {"color": "red", "value": None}  # for no data

    def case(expected, *servers):
        """Each server's `handhold_ready`, or None for a dead one."""
        series = [("up", n, ready is not None) for n, ready in enumerate(servers)]
        series += [("handhold_ready", n, ready) for n, ready in enumerate(servers) if ready is not None]
        inputs = [{"series": f'{name}{{job="handhold",instance="{n}"}}', "values": f"{v:d}"} for name, n, v in series]
        check = {"expr": tile["targets"][0]["expr"], "eval_time": "0m", "exp_samples": [{"value": expected}]}
        return {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}

    cases = [case(1, 1, 1), case(0, 1, 0), case(0, 1, None), case(0, None), case(0)]
    (tmp_path / "ready.yml").write_text(yaml.safe_dump({"tests": cases}))
    status, output = promtool("test", "rules", "ready.yml", cwd=tmp_path)
    assert status == 0, output


def test_panels_use_the_provisioned_data_source():
    (source,) = yaml.safe_load((DOCKER / "grafana/provisioning/datasources/prometheus.yml").read_text())["datasources"]
    assert {panel["datasource"]["uid"] for panel in PANELS} == {source["uid"]}


@needs("prometheus")
@pytest.mark.slow
def test_every_dashboard_query_has_data_from_a_server_under_load(serve_fake, fake, tmp_path):
    fake.seconds = 0.02
    server, port = serve_fake(max_queue=4), free_port()
    config = yaml.safe_load((PROMETHEUS / "prometheus.yml").read_text())
    config["global"]["scrape_interval"] = "500ms"
    config["rule_files"] = [str(PROMETHEUS / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{server.port}"]}]
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    command = [
        "prometheus",
        f"--config.file={tmp_path / 'prometheus.yml'}",
        f"--storage.tsdb.path={tmp_path / 'data'}",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    with process(command, tmp_path / "log"), Client(port) as prometheus, ThreadPoolExecutor(8) as clients:

        def query(expression):
            response = prometheus.get("/api/v1/query", params={"query": expression.replace("$__rate_interval", "1m")})
            return response.raise_for_status().json()["data"]["result"]

        def load_until_scraped():
            list(clients.map(server.predict, range(32, 40)))
            return query("rate(handhold_dropped_total[1m]) > 0") and query("rate(handhold_objects_total[1m]) > 0")

        wait_for(lambda: prometheus.get("/-/ready").is_success)
        wait_for(load_until_scraped)
        for target in (target for panel in PANELS for target in panel["targets"]):
            series = query(target["expr"])
            assert any(math.isfinite(float(one["value"][1])) for one in series), target
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= set(series[0]["metric"]), target
