"""Package metadata, read from settings.ini. The notebooks go into the package too."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

ini = ConfigParser()
ini.read(Path(__file__).with_name("settings.ini"), encoding="utf-8")
project = ini["DEFAULT"]

setup(
    name=project["lib_name"],
    version=project["version"],
    description=project["description"],
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=f">={project['min_python']}",
    packages=[*find_packages(include=["robustnb", "robustnb.*"]), "robustnb.nbs"],
    package_dir={"robustnb.nbs": "nbs"},
    package_data={"robustnb": ["py.typed"], "robustnb.nbs": ["**/*.ipynb"]},
    install_requires=project["requirements"].split(),
    extras_require={
        "tensorboard": ["tensorboard"],
        "timm": ["timm"],
        "hf": ["transformers"],
        "onnx": ["onnx", "onnxscript"],
        "dev": project["dev_requirements"].split(),
    },
    entry_points={
        "console_scripts": ["robustnb = robustnb.__main__:main"],
        "nbdev": ["robustnb = robustnb._modidx:d"],
    },
)
