import subprocess
import sys


def test_schemathesis_finds_no_crash_and_no_answer_outside_the_schema(serve_fake, tmp_path):
    url = serve_fake().base_url.join("/openapi.json")
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = ["--checks", checks, "--max-examples", "25", "--seed", "0", "--suppress-health-check", "all"]
    command = [sys.executable, "-m", "schemathesis.cli", "run", str(url), *options]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0 and "Tested: 6" in result.stdout, result.stdout + result.stderr
