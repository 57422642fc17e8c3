"""A folder's studies.yaml: which of its runs make up each set of tables, and how they are compared."""

import glob
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, TypeAdapter, ValidationError

from cl_sweep.config.fields import Names, Positive, describe, folder_name, settings
from cl_sweep.data.yaml_file import NULLS, read_yaml
from cl_sweep.errors import UserError
from cl_sweep.report.exports import read_export
from cl_sweep.store.folder import RunFolder

STUDIES_FILE = "studies.yaml"
UNSET = ("", *NULLS)


@settings
class Study:
    runs: Names = ()  # patterns below the file's folder; by default, the study's name
    baseline: str | None = None
    measure: Literal["op", "bwt", "fwt"] | None = None
    margin: Positive | None = None
    unit: Literal["pair", "order"] | None = None
    published: bool | None = None


def read_studies(folder: Path) -> dict[str, tuple[list[Path | RunFolder], dict[str, object]]]:
    """By name, the paths and exported runs of each study, and the options of `tables` that it sets."""
    file, studies = folder / STUDIES_FILE, {}
    given = read_yaml(file)
    if not (given and isinstance(given, dict) and all(isinstance(it, dict) or it in UNSET for it in given.values())):
        raise UserError(f"{file} should hold the names of studies, each with a colon and then its keys.")
    for name, keys in given.items():
        given[name] = {} if keys in UNSET else {key: value for key, value in keys.items() if value not in UNSET}
    try:
        entries = TypeAdapter(dict[Annotated[str, AfterValidator(folder_name)], Study]).validate_python(given)
    except ValidationError as error:
        raise UserError(f"{file}: {describe(error)}") from error
    for name, study in entries.items():
        inputs = [found for pattern in study.runs or [glob.escape(name)] for found in _matching(folder, pattern)]
        studies[name] = (
            inputs,
            {key: value for key, value in vars(study).items() if key != "runs" and value is not None},
        )
    return studies


def _matching(folder: Path, pattern: str) -> list[Path | RunFolder]:
    """An exported run matches as its folder would."""

    def paths(pattern: str) -> list[Path]:
        return [folder / path for path in sorted(glob.glob(pattern, root_dir=folder))]  # noqa: PTH207 (for "." and "/")

    exported = [run for parent in paths(str(Path(pattern).parent)) for run in read_export(parent)]
    exported = [run for run in exported if fnmatchcase(run.path.name, Path(pattern).name)]
    if exported or paths(pattern):
        return [*paths(pattern), *exported]
    raise UserError(f"{folder / STUDIES_FILE}: nothing beside it matches '{pattern}'. Correct that study's `runs`.")
