"""A YAML file that a user has written."""

from pathlib import Path
from typing import Any

import yaml

from cl_sweep.errors import UserError

NULLS = ("null", "~")  # which stay text, as every value does


def read_yaml(path: Path) -> Any:
    try:
        return yaml.load(path.read_bytes(), Loader=_TextLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML in UTF-8: {' '.join(str(error).split())}.") from error


class _TextLoader(yaml.BaseLoader):
    """Every value stays text: a task called 007 or no, and an instruction that holds ${x}."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.MarkedYAMLError(problem="a name stands twice in the mapping", problem_mark=node.start_mark)
        return mapping
