"""Building the Rust programs. Only the ones that changed are compiled again."""

import subprocess
import sys

from benches.contenders import PROGRAMS, ROOT

CARGO = ["--release", "--target-dir", str(PROGRAMS.parent)]

QUICK = ["--config", "profile.release.package.leasehold.incremental=true"]


def build(*, leasehold: bool, apalis: bool, quick: bool) -> None:
    cargo("build", *CARGO, "--bin", "bench-bare", "--bin", "bench-relay")
    if leasehold:
        cargo("build", *CARGO, *(QUICK if quick else []))
    if apalis:
        cargo("build", *CARGO, "--package", "bench-apalis")


def cargo(*arguments: str) -> None:
    if subprocess.run(["cargo", *arguments], cwd=ROOT / "benches/rust").returncode != 0:
        sys.exit("error: the build failed")
