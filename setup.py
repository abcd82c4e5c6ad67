"""Ships csrc/ inside the package. Nothing is compiled here: kernels build on first use."""

from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py


class BuildWithKernelSources(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            self.copy_tree("csrc", str(Path(self.build_lib, "fastops", "csrc")))


setup(
    packages=find_packages(include=["fastops", "fastops.*"]),
    package_data={"fastops": ["py.typed"], "fastops.fusion": ["include/*.cuh"], "fastops.patching": ["*.json"]},
    cmdclass={"build_py": BuildWithKernelSources},
)
