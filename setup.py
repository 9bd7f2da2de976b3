"""Ships the top-level configs/ folder inside the package. The rest is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["detlib*"]), "detlib.configs"],
    package_dir={"detlib.configs": "configs"},
    package_data={"detlib": ["py.typed"], "detlib.configs": ["*.yaml"]},
)
