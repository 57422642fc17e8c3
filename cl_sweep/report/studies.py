"""A folder's studies.yaml: which of its runs make up each set of tables, and how they are compared."""

import glob
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, TypeAdapter, ValidationError

from cl_sweep.config.fields import Names, Positive, describe, folder_name, settings
from cl_sweep.data.yaml_file import NULLS, read_yaml
from cl_sweep.errors import UserError

STUDIES_FILE = "studies.yaml"
UNSET = ("", *NULLS)


@settings
class Study:
    runs: Names | None = None  # patterns below the file's folder; null is the study's name
    baseline: str | None = None
    measure: Literal["op", "bwt", "fwt"] | None = None
    margin: Positive | None = None
    unit: Literal["pair", "order"] | None = None
    published: bool | None = None

    @property
    def options(self) -> dict[str, object]:
        return {key: value for key, value in vars(self).items() if key != "runs" and value is not None}


Studies = dict[Annotated[str, AfterValidator(folder_name)], Study]


def read_studies(folder: Path) -> dict[str, tuple[list[Path], Study]]:
    """By name, each study with the folders and scores files that it names."""
    file = folder / STUDIES_FILE
    given = read_yaml(file)
    if not (given and isinstance(given, dict)):
        raise UserError(f"{file} should hold the names of studies, each with a colon and then its keys.")
    try:
        studies = TypeAdapter(Studies).validate_python({name: _without_nulls(keys) for name, keys in given.items()})
    except ValidationError as error:
        raise UserError(f"{file}: {describe(error)}") from error
    return {name: (_paths(file, name, study), study) for name, study in studies.items()}


def _without_nulls(keys: Any) -> Any:
    if keys in UNSET:
        return {}
    return {key: value for key, value in keys.items() if value not in UNSET} if isinstance(keys, dict) else keys


def _paths(file: Path, name: str, study: Study) -> list[Path]:
    paths = []
    for pattern in study.runs or [glob.escape(name)]:
        found = sorted(glob.glob(pattern, root_dir=file.parent))  # noqa: PTH207 (Path.glob refuses "." and "/")
        if not found:
            raise UserError(f"{file}: nothing beside it matches '{pattern}'. Correct the `runs` of {name}.")
        paths += [file.parent / path for path in found]
    return paths
