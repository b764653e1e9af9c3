"""The files of a new backend. `examples/numpy-backend` is these, for the name "numpy"."""

from importlib import resources

_PYPROJECT = """\
[build-system]
requires = ["setuptools>=70.1"]
build-backend = "setuptools.build_meta"

[project]
name = "ferrule-{name}"
version = "0.1.0"
description = "The {name} backend for Ferrule"
readme = "README.md"
requires-python = ">=3.11"
# Install Ferrule first. It is not listed, since pip would look for it on the package index, where
# the name is not Ferrule's. The backend's `api_version` is what checks that the two match.
dependencies = ["numpy>=2.0"]

[project.entry-points."ferrule.backends"]
{name} = "{module}"

[tool.setuptools.packages.find]
include = ["{module}*"]
"""

_README = """\
# ferrule-{name}

The `{name}` backend for Ferrule. It computes the primitive ops in NumPy, which is enough to run
every model, slowly. In this folder, and in the environment that has Ferrule:

```
pip install --editable .
ferrule devices
ferrule conformance --backend {name}
ferrule run HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" --backend {name} --strict
```

All the code is in `{module}/__init__.py`. To make it yours:

1. List your hardware in `Backend.devices`, and put `Buffer` and `Device.upload` in its memory.
2. Replace the kernels, and run the conformance suite after each. Whatever `Device.declines` gives
   a reason for is decomposed, or runs on the CPU.
3. For speed, move work from `Executable.run` to `Device.compile`, keep weights quantized, and add
   composites such as `attention`. `ferrule explain` shows which are still decomposed. Keep
   `Device.measure` in step with `Device.upload`.

`docs/backends.md` in Ferrule's source has the contract, the meaning of each op, and which to write
first.
"""


def module_name(name: str) -> str:
    return f"ferrule_{name.replace('-', '_')}"


def files(name: str) -> dict[str, str]:
    """The text of each file, by its path. `name` is put in as it is, so check it first."""
    module = module_name(name)
    source = (resources.files(__name__) / "backend.py").read_text(encoding="utf-8")
    return {
        ".gitignore": "__pycache__/\nbuild/\ndist/\n*.egg-info/\n",
        "README.md": _README.format(name=name, module=module),
        "pyproject.toml": _PYPROJECT.format(name=name, module=module),
        f"{module}/__init__.py": source.replace('NAME = "numpy"', f'NAME = "{name}"'),
    }
