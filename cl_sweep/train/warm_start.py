"""Imported by a fork server, so that the processes of `check` need not each do what a run does only once."""

from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.models.qwen3.modeling_qwen3 import Qwen3Config

from cl_sweep.provenance import code_version, library_versions

get_checkpoint_conversion_mapping(Qwen3Config.model_type)  # compiles a thousand patterns
code_version()
library_versions()
