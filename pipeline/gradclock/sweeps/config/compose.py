"""Hydra's composition and sweeps, without its global state or its tracebacks."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, product
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from gradclock import plugins
from gradclock.errors import BadInput, unknown
from gradclock.results.tables import read_text
from gradclock.sweeps.config import commas, folders

MOST_JOBS = 1000
_MOST_COUNTED = 1000 * MOST_JOBS
GROUPS = ("study", "size")


class ConfFolder(FileConfigSource):
    """Hides the catalogues, which Hydra would take for groups, and reads Windows' files."""

    @staticmethod
    def scheme() -> str:
        return "gradclock"

    def is_group(self, config_path: str) -> bool:
        return config_path not in ("method", "workload") and super().is_group(config_path)

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        content = folders.read(path)
        if path.name == "gradclock.yaml":  # a project's own needs to hold only what it changes
            defaults = folders.read(folders.packaged() / path.name)
            content = DictConfig(OmegaConf.merge(defaults, content))
        if path.stem == "submitit_slurm":  # it is meant to be merged with the plugin's schema
            warnings.filterwarnings("ignore", rf"\s*'hydra/launcher/{path.stem}' is validated")
        header = self._get_header_dict(read_text(path))
        return ConfigResult(self.provider, self.full_path(), content, header)


def application() -> Hydra:
    Plugins.instance()  # registers Hydra's own sources, and any launcher's configs
    SourcesRegistry.instance().register(ConfFolder)
    if version.getbase() is version._UNSPECIFIED_ or version.getbase() is None:
        version.setbase("1.3")
    search = ConfigSearchPathImpl()
    for folder in folders.folders():
        search.append("main", f"gradclock://{folder}")
    search.append("hydra", "pkg://hydra.conf")
    search.append("schema", "structured://")
    return Hydra("gradclock", ConfigLoaderImpl(search))


@contextmanager
def _as_bad_input() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        if isinstance(error.__cause__, BadInput):
            raise error.__cause__ from None
        text = str(error).split("Config search path")[0].split("\nSee https")[0]
        raise BadInput(" ".join(text.split())) from None


def own_settings() -> list[str]:
    defaults = folders.read(folders.packaged() / "gradclock.yaml")
    return [str(key) for key in defaults if key not in ("defaults", "hydra")] + list(GROUPS)


def setting_names() -> list[str]:
    return [*own_settings(), *plugins.settings()]


def _parse(text: str) -> Override:
    key, _, value = text.partition("=")
    name = key.lstrip("+~").split(".")[0].split("/")[0]
    if name != "hydra" and name not in (known := setting_names()):
        raise unknown("setting", name, known)
    commas.refuse_misread(key.lstrip("+~"), value)
    if name != "hydra" and name not in GROUPS and not key.startswith("~"):
        text = f"++{key.lstrip('+')}={value}"
    try:
        return OverridesParser.create().parse_overrides([text])[0]
    except HydraException:
        raise BadInput(
            f"Cannot read {key}={value}. Write a list as '{key}=[a,b]', in quotes or with no "
            f"space. Quote text with spaces, accents or brackets as \"{key}='...'\"."
        ) from None


def normalise(overrides: Sequence[str]) -> list[str]:
    return [str(_parse(text).input_line) for text in overrides]


def expand(overrides: Sequence[str], multirun: bool, can_sweep: bool = True) -> list[list[str]]:
    """Each job's overrides, in the order in which Hydra's sweeper numbers them."""
    choices = {}
    for override in map(_parse, overrides):
        key, name = override.get_key_element(), override.key_or_group
        if not override.is_sweep_override():
            choices[key] = [str(override.input_line)]
            continue
        if not override.is_discrete_sweep():
            raise BadInput(f"{name} needs a list of values, such as {name}=a,b.")
        values = list(islice(override.sweep_string_iterator(), _MOST_COUNTED))
        if not multirun:
            typed = str(override.input_line).partition("=")[2]
            raise commas.several_values(name, typed, values, can_sweep)
        choices[key] = [f"{key}={value}" for value in values]
    if not 0 < (jobs := math.prod(map(len, choices.values()))) <= MOST_JOBS:
        least = "at least " if _MOST_COUNTED in map(len, choices.values()) else ""
        raise BadInput(
            f"This sweep has {least}{jobs:,} jobs, and must have 1 to {MOST_JOBS:,}. Change its "
            "values, or use lists, which share a job."
        )
    return [list(job) for job in product(*choices.values())]


def compose(overrides: Sequence[str]) -> DictConfig:
    """One job's configuration, Hydra's own node included."""
    for key, _, value in (text.partition("=") for text in overrides):
        if key in GROUPS and value != "null" and value not in folders.files_of(key):
            raise unknown(key, value, folders.files_of(key))
    with _as_bad_input():
        return application().compose_config("gradclock", list(overrides), RunMode.RUN)


def job_values(config: DictConfig) -> dict[str, Any]:
    with _as_bad_input():
        kept = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
        return folders.plain(kept)
