"""A task that `datasets` loads, by its name on the hub or from a folder."""

from collections.abc import Collection, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from cl_sweep.config.stream import DatasetSettings
from cl_sweep.data.own.discovery import OTHER_SPLIT_NAMES, SPLIT_NAMES, is_saved_dataset
from cl_sweep.errors import UserError, first_line


def load_dataset(source: DatasetSettings) -> Any:
    import datasets

    datasets.disable_progress_bars()
    try:
        if is_saved_dataset(Path(source.path)):
            return datasets.load_from_disk(source.path)
        return datasets.load_dataset(source.path, source.name, revision=source.revision)
    except Exception as error:  # `datasets` passes on the errors of the hub, of HTTP and of Arrow
        raise UserError(
            f"Cannot load the dataset {source.path}: {first_line(error)}. Check its name and the network."
        ) from error


def splits_of_dataset(source: DatasetSettings, named: Mapping[str, str]) -> Collection[str]:
    return match_splits(source, _split_names(source), named).keys()


def match_splits(source: DatasetSettings, names: Collection[str], named: Mapping[str, str]) -> dict[str, str]:
    """The dataset's own name for each of our splits that it has. `named` holds those that the user gave."""
    found = {known[name]: name for known in (OTHER_SPLIT_NAMES, SPLIT_NAMES) for name in names if name in known}
    found |= named
    for split, name in (found or {"train": "train"}).items():
        if name not in names:
            raise UserError(
                f"The dataset {source.path} has no split '{name}'. Set `{split}:` to one of {', '.join(names)}."
            )
    return found


def dataset_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    """A ClassLabel is read as its name; -1 is how `datasets` marks a label that is withheld."""
    named = {column: feature.names for column, feature in dataset.features.items() if hasattr(feature, "int2str")}
    for batch in dataset.with_format("arrow").iter(1024):
        for row in batch.to_pylist():
            yield row | {key: "" if row[key] in (-1, None) else names[row[key]] for key, names in named.items()}


@cache
def _split_names(source: DatasetSettings) -> tuple[str, ...]:
    """Remembered, since each run of a grid asks."""
    return tuple(load_dataset(source))
