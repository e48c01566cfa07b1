"""The Node package installs from a tarball and from git, for ESM, CommonJS and TypeScript."""

import json
import shutil
from pathlib import Path

import pytest
from node_project import APPS, PACKAGE, TSC, handler, run

from rig import ROOT, Rig

PROGRAMS = {
    "esm.mjs": 'import { serve } from "leasehold"; serve({ work: (n) => n + 1 });',
    "commonjs.cjs": 'require("leasehold").serve({ work: (n) => n + 1 });',
}


@pytest.fixture
def clone(tmp_path_factory) -> Path:
    """The files that git has or would take, with nothing built."""
    folder = tmp_path_factory.mktemp("clone")
    listing = "git ls-files --cached --others --exclude-standard node package.json .gitignore"
    for name in run(*listing.split(), cwd=ROOT).splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder


def tarball(clone: Path) -> Path:
    (clone / "node/node_modules").symlink_to(PACKAGE / "node_modules")
    return clone / run("npm", "pack", "--silent", "./node", cwd=clone).strip()


def git_url(clone: Path) -> str:
    run("git", "init", cwd=clone)
    run("git", "add", ".", cwd=clone)
    author = "-c", "user.name=test", "-c", "user.email=test@example.com"
    run("git", *author, "commit", "--message=test", cwd=clone)
    return f"git+{clone.as_uri()}"


@pytest.mark.parametrize("source", [tarball, git_url])
def test_an_installed_package_runs_jobs_and_has_types(rig: Rig, clone, source):
    project = rig.folder / "project"
    project.mkdir()
    (project / "package.json").write_text("{}")

    run("npm", "install", "--prefer-offline", "--no-audit", source(clone), cwd=project)

    assert [module.name for module in project.glob("node_modules/[!.]*")] == ["leasehold"]
    installed = next(project.glob("node_modules/leasehold/**/dist"))
    assert run("diff", "-r", installed, PACKAGE / "dist", cwd=project) == ""
    for name, text in PROGRAMS.items():
        (project / name).write_text(text)
        config = rig.config(
            jobs={"work": {"queue": rig.queue, "handler": handler(f"project/{name}")}}
        )
        [trial] = rig.cli_json("try", "--json", "work", "41", config=config)
        assert trial["reply"]["result"] == 42

    # The peers go in the folder above. Nest 10 is CommonJS, so each way of resolving can use it.
    (project / "node_modules/@types").symlink_to(PACKAGE / "node_modules/@types")
    (rig.folder / "node_modules").symlink_to(APPS / "oldest-nestjs/node_modules")
    for suffix in ("ts", "mts", "cts"):
        shutil.copy(APPS / "typed.ts", project / f"typed.{suffix}")
    check = "node", TSC, "--noEmit", "--strict", "--skipLibCheck", "--esModuleInterop"
    check += "--target", "es2021", "--types", "node"
    run(*check, "--module", "node16", "typed.mts", "typed.cts", cwd=project)
    run(*check, "--module", "commonjs", "--moduleResolution", "node10", "typed.ts", cwd=project)


def test_the_manifest_for_git_agrees_with_the_packages_own():
    for_git = json.loads((ROOT / "package.json").read_text().replace("node/", ""))
    own = json.loads((PACKAGE / "package.json").read_text())

    assert for_git.pop("devDependencies").items() <= own.pop("devDependencies").items()
    differing = {key for key in for_git | own if for_git.get(key) != own.get(key)}
    assert differing == {"description", "private", "type"}
