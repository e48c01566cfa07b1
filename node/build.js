// Compiles src/ into dist/, once as ES modules and once as CommonJS.
// It checks no types, so that an install from git needs only the compiler. scripts/lint checks them.

import { execFileSync } from "node:child_process";
import { rmSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { fileURLToPath } from "node:url";

const compiler = createRequire(import.meta.url).resolve("typescript/bin/tsc");

function compile(...options) {
  execFileSync(process.execPath, [compiler, "--noCheck", ...options], { stdio: "inherit" });
}

process.chdir(fileURLToPath(new URL(".", import.meta.url)));
rmSync("dist", { recursive: true, force: true });
compile("--outDir", "dist/esm");
writeFileSync("dist/esm/package.json", '{"type": "module"}\n');
compile("--outDir", "dist/cjs", "--module", "commonjs", "--moduleResolution", "node10");
writeFileSync("dist/cjs/package.json", '{"type": "commonjs"}\n');
