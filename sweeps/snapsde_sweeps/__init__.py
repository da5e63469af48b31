"""Studies: a grid of trials, run by Ray Tune and recorded in MLflow. Importing this package imports neither."""

from typing import TYPE_CHECKING

__all__ = ["run"]

if TYPE_CHECKING:
    from snapsde_sweeps.notebook import run
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from snapsde_sweeps.notebook import run  # It needs OmegaConf, and a trial does not.

        return run
