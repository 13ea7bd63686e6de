"""Where configuration files are, and reading one."""

from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from gradclock import plugins
from gradclock.errors import BadInput
from gradclock.results.tables import read_text


def packaged() -> Path:
    """`conf/` of the checkout in an editable install, else the copy that the wheel ships."""
    package = Path(__file__).parents[2]
    checkout = package.parents[1] / "conf"
    is_checkout = package.parent.name == "pipeline" and (checkout / "gradclock.yaml").exists()
    return checkout if is_checkout else package / "conf"


def folders() -> list[Path]:
    """The first to hold a file wins."""
    local = plugins.local_conf()
    return [local, packaged()] if local and local != packaged().resolve() else [packaged()]


def files_of(group: str) -> dict[str, Path]:
    return {
        p.stem: p for folder in reversed(folders()) for p in sorted(folder.glob(f"{group}/*.yaml"))
    }


def read(path: Path) -> DictConfig:
    try:
        content = OmegaConf.create(read_text(path))
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError) as error:
        raise BadInput(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, DictConfig):
        raise BadInput(f"{path} holds a list. Write it as `setting: value` lines.")
    return content


def plain(config: DictConfig) -> dict[str, Any]:
    return dict(OmegaConf.to_container(config, resolve=True))  # type: ignore[arg-type]
