/**
 * Takes stdin and stdout for the protocol. From then on the program, its loggers and its subprocesses
 * read nothing from stdin, and what they print goes to stderr, which the daemon logs.
 */

import { closeSync, constants, fstatSync, openSync, writeSync } from "node:fs";
import { Socket } from "node:net";
import type { Readable } from "node:stream";
import { setImmediate } from "node:timers/promises";

const STDIN = 0;
const STDOUT = 1;
const FULL_PIPE_PAUSE_MS = 1;

/**
 * Gives the pipe at `fd` a new descriptor, which it returns, and puts the file `replacement` in its place.
 * Node has no `dup2`, but a file that is opened gets the lowest free number. This returns undefined, and
 * changes nothing, if either file cannot be opened, as after a change of user.
 */
function movePipe(fd: number, replacement: string, flags: number): number | undefined {
  let moved: number;
  try {
    if (!fstatSync(fd).isFIFO()) return undefined;
    closeSync(openSync(replacement, flags));
    moved = openSync(`/dev/fd/${fd}`, flags);
  } catch {
    return undefined;
  }
  closeSync(fd);
  if (openSync(replacement, flags) !== fd) {
    throw new Error(`another thread has opened a file as descriptor ${fd}, while leasehold was replacing it`);
  }
  return moved;
}

async function flushStdout(): Promise<void> {
  await new Promise((resolve) => process.stdout.write("", resolve));
  await setImmediate();
  await setImmediate();
}

/** Writes whole lines. It blocks while the pipe is full, so a line is out even if the job then blocks or exits. */
export class LineWriter {
  readonly #fd: number;
  #pending = "";

  constructor(fd: number) {
    this.#fd = fd;
    process.on("exit", this.#flush);
  }

  /** The lines of all jobs that end in one turn of the event loop share a system call. */
  writeSoon(line: string): void {
    if (this.#pending === "") process.nextTick(this.#flush);
    this.#pending += `${line}\n`;
  }

  writeNow(line: string): void {
    this.#pending += `${line}\n`;
    this.#flush();
  }

  readonly #flush = (): void => {
    let bytes = Buffer.from(this.#pending);
    this.#pending = "";
    while (bytes.length > 0) {
      try {
        bytes = bytes.subarray(writeSync(this.#fd, bytes));
      } catch (error) {
        if ((error as NodeJS.ErrnoException).code !== "EAGAIN") throw error;
        Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, FULL_PIPE_PAUSE_MS);
      }
    }
  };
}

export async function takeStdout(): Promise<LineWriter> {
  // A pipe must not be moved while the event loop watches it, which it does for a turn after a write has had to wait.
  do await flushStdout();
  while (process.stdout.writableLength > 0);
  const moved = movePipe(STDOUT, "/dev/fd/2", constants.O_WRONLY | constants.O_APPEND);
  // One stream keeps the lines of both in order. It also guards the replies if the pipe could not be moved.
  process.stdout.write = process.stderr.write.bind(process.stderr);
  process.stderr.on("drain", () => process.stdout.emit("drain"));
  return new LineWriter(moved ?? STDOUT);
}

/** Passes on each line of stdin, and returns the stream. */
export function takeStdin(onLine: (line: string) => void): Readable {
  const moved = movePipe(STDIN, "/dev/null", constants.O_RDONLY);
  const input = moved === undefined ? process.stdin : new Socket({ fd: moved, readable: true, writable: false });
  let unfinished = "";
  return input.setEncoding("utf8").on("data", (chunk: string) => {
    const lines = chunk.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop() ?? "";
    for (const line of lines) onLine(line);
  });
}
