"""What pyproject.toml cannot say: the C extension, and the .pth file beside the package."""

import os
import shutil
import sys
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import PlatformError

NATIVE = "src/forksafe_prof/_native"
FLAGS = ["-std=gnu11", "-fvisibility=hidden", "-Wall", "-Wextra"]
FLAGS += ["-Wno-unused-parameter", "-Wno-missing-field-initializers"]
if os.environ.get("FSPROF_WERROR") == "1":
    FLAGS.append("-Werror")


class BuildOrExplain(build_ext):
    """Names what the machine lacks, which the compiler's own errors would not."""

    def build_extensions(self) -> None:
        compiler = self.compiler.compiler_so[0]
        if not shutil.which(compiler):
            self._refuse(
                f"there is no C compiler here ({compiler} was not found)", "gcc, or name another in CC"
            )
        if not any(os.path.exists(f"{folder}/Python.h") for folder in self.compiler.include_dirs):
            python = f"python{sys.version_info.major}.{sys.version_info.minor}"
            self._refuse(
                "this Python's C headers are missing (Python.h was not found)",
                f"{python}-dev (Debian, Ubuntu) or {python}-devel (Fedora, RHEL)",
            )
        super().build_extensions()

    def _refuse(self, cause: str, remedy: str) -> None:
        raise PlatformError(
            f"forksafe-prof cannot be built, because {cause}.\n"
            f"Install {remedy}.\n"
            "Or run scripts/build-wheels on another machine, and install one of its wheels here."
        )


class BuildWithPth(build_py):
    """Puts the .pth file at the wheel's root, so that installers record it and remove it."""

    def run(self) -> None:
        super().run()
        # An editable wheel is assembled in install_lib, and build_lib is thrown away.
        root = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.mkpath(root)
        self.copy_file("src/forksafe_prof.pth", os.path.join(root, "forksafe_prof.pth"))


setup(
    cmdclass={"build_ext": BuildOrExplain, "build_py": BuildWithPth},
    ext_modules=[
        Extension(
            "forksafe_prof._native.core",
            sources=sorted(glob(f"{NATIVE}/**/*.c", recursive=True)),
            depends=sorted(glob(f"{NATIVE}/**/*.h", recursive=True)),
            include_dirs=[NATIVE],
            extra_compile_args=FLAGS,
        )
    ],
)
