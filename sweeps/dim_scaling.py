"""Runs the dimension study, with any `key=value` overrides. As a job: ray job submit -- python sweeps/dim_scaling.py"""

import sys

from snapsde_cli.main import main

if __name__ == "__main__":
    main(["sweep", "dim-scaling", *sys.argv[1:]])
