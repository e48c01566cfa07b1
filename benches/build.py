"""Building the Rust programs. Only the ones that changed are compiled again."""

import subprocess
import sys

from benches.contenders import PROGRAMS, ROOT

CARGO = ["--release", "--target-dir", str(PROGRAMS.parent)]

# With LTO, rustc generates every dependency's code again at each link. The linker can do the same
# work and cache it. This needs lld, which is Rust's default on x86-64 Linux.
QUICK = [
    *("rustc", *CARGO, "--package", "bench-leasehold"),
    *("--config", "profile.release.package.leasehold.incremental=true"),
    *("--", "-Clinker-plugin-lto", f"-Clink-arg=-Wl,--thinlto-cache-dir={PROGRAMS.parent}/lto"),
]


def build(*, leasehold: bool, apalis: bool, quick: bool) -> None:
    cargo("build", *CARGO, "--bin", "bench-bare")
    if leasehold:
        cargo(*(QUICK if quick else ["build", *CARGO]))
    if apalis:
        cargo("build", *CARGO, "--package", "bench-apalis")


def cargo(*arguments: str) -> None:
    if subprocess.run(["cargo", *arguments], cwd=ROOT / "benches/rust").returncode != 0:
        sys.exit("error: the build failed")
