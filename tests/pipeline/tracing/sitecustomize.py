"""When on PYTHONPATH, records the parameters that a stage reads and the modules that it imports."""

import atexit
import json
import os
import sys
from pathlib import Path


def install_tracer(trace_path: Path) -> None:
    from refinecap import params

    accessed_keys, prefixes, load_params = set(), {}, params.load_params

    def load_traced_params(*arguments):
        root = load_params(*arguments)
        sections = {f"{name}.": v for name, v in vars(root).items() if hasattr(v, "model_dump")}
        prefixes.update({id(v): (v, name) for name, v in {"": root, **sections}.items()})
        return root

    def get_traced_attribute(section, name):
        value = object.__getattribute__(section, name)
        if id(section) in prefixes:
            prefix, fields = prefixes[id(section)][1], type(section).model_fields
            if name in fields and id(value) not in prefixes:
                accessed_keys.add(prefix + name)
            elif prefix and name.startswith("model_dump"):
                accessed_keys.update(prefix + field for field in fields)
        return value

    def write_trace():
        trace = {"params": sorted(accessed_keys), "modules": sorted(sys.modules)}
        trace_path.write_text(json.dumps(trace))

    params.load_params, params.Section.__getattribute__ = load_traced_params, get_traced_attribute
    atexit.register(write_trace)


if sys.orig_argv[1:2] == ["-m"] and sys.orig_argv[2].startswith("stages."):
    install_tracer(Path(os.environ["STAGE_TRACE_DIRECTORY"]) / f"{os.environ['DVC_STAGE']}.json")
