"""The deployment recipes, as far as they can be checked without the real thing."""

import json
import re
import subprocess
from importlib.metadata import distribution, version

import jsonschema
import yaml

from conftest import ROOT

RECIPES = ROOT / "cluster" / "recipes"


def test_the_autoscaler_file_meets_rays_schema_and_keeps_jobs_on_loopback():
    schema = json.loads(distribution("ray").locate_file("ray/autoscaler/ray-schema.json").read_text())
    config = yaml.safe_load((RECIPES / "autoscaler.yaml").read_text())
    jsonschema.validate(config, schema)
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert config["head_start_ray_commands"][0] == config["worker_start_ray_commands"][0] == "ray stop"
    assert "--env=NVIDIA_VISIBLE_DEVICES=all" in config["docker"]["worker_run_options"]
    profiles = {kind["node_config"]["IamInstanceProfile"]["Arn"] for kind in config["available_node_types"].values()}
    assert len(profiles) == 2


def test_kuberay_wants_a_token_and_names_the_ray_that_the_image_has():
    spec = list(yaml.safe_load_all((RECIPES / "kuberay.yaml").read_text()))[1]["spec"]
    assert (spec["authOptions"]["mode"], spec["rayVersion"]) == ("token", version("ray"))


def test_the_slurm_script_parses():
    subprocess.run(["bash", "-n", RECIPES / "slurm.sh"], check=True)


def test_the_image_has_every_package():
    assert "rsync openssh-client" in (ROOT / "Dockerfile").read_text()
    copied = re.findall(r"^COPY (\w+) \1$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    assert sorted(copied) == sorted(path.parts[-3] for path in ROOT.glob("*/snapsde*/py.typed"))
