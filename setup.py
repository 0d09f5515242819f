"""What pyproject.toml cannot say: the C extension, and the .pth file beside the package."""

import os
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_py import build_py

NATIVE = "src/forksafe_prof/_native"
FLAGS = ["-std=gnu11", "-fvisibility=hidden", "-Wall", "-Wextra"]
FLAGS += ["-Wno-unused-parameter", "-Wno-missing-field-initializers"]
if os.environ.get("FSPROF_WERROR") == "1":
    FLAGS.append("-Werror")


class BuildWithPth(build_py):
    """Puts the .pth file at the wheel's root, so that installers record it and remove it."""

    def run(self) -> None:
        super().run()
        # An editable wheel is assembled in install_lib, and build_lib is thrown away.
        root = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.mkpath(root)
        self.copy_file("src/forksafe_prof.pth", os.path.join(root, "forksafe_prof.pth"))


setup(
    cmdclass={"build_py": BuildWithPth},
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
