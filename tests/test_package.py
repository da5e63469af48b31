import subprocess
import sys

from conftest import ROOT, command


def test_a_wheel_holds_every_source_file_and_runs_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", tmp_path / "site", ROOT], check=True)
    packages = sorted(ROOT.glob("*/snapsde*/__init__.py"))
    assert len(packages) == 5
    for package in (path.parent for path in packages):
        for source in (*package.rglob("*.py"), *package.rglob("*.yaml")):
            assert (tmp_path / "site" / source.relative_to(package.parent)).read_bytes() == source.read_bytes()
    done = command("example", "double-well", "--out", "x.csv", cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert done.returncode == 0, done.stderr
