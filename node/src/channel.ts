/** The child's end of the `process` protocol: it starts a run for each job document, and passes on the notices. */

import type { Readable } from "node:stream";

import type { JobDocument } from "./document.js";
import { Stopped } from "./errors.js";
import type { StopReason } from "./errors.js";
import { failure } from "./replies.js";
import type { Reply } from "./replies.js";
import { Run } from "./run.js";
import { takeStdin, takeStdout } from "./stdio.js";
import type { LineWriter } from "./stdio.js";

/** It must not settle while the job's code may still run, as the daemon frees the job's keys on a reply. */
export type Handle = (run: Run) => Promise<Reply>;

type Line = JobDocument & { stop?: StopReason; notice?: string };

/** The ESM and the CommonJS copy of the package share this flag. */
const IS_OPEN = Symbol.for("leasehold.channel");
/** Most programs leave a pool or a timer open and would never exit by themselves, so this wait is short. */
const TIME_TO_CLEAN_UP_MS = 400;

export class Channel {
  /** Resolves once no more jobs are read, and all that were not told to stop have ended. */
  readonly closed: Promise<void>;
  readonly #handle: Handle;
  readonly #writer: LineWriter;
  readonly #input: Readable;
  readonly #runs = new Map<number, Run>();
  #resolveClosed: (() => void) | undefined;
  #isReading = true;

  static async open(handle: Handle): Promise<Channel> {
    if (IS_OPEN in process) throw new Error("a process has one stdin, so it can have one serve() or one transport");
    Object.defineProperty(process, IS_OPEN, { value: true });
    return new Channel(handle, await takeStdout());
  }

  private constructor(handle: Handle, writer: LineWriter) {
    this.#handle = handle;
    this.#writer = writer;
    this.closed = new Promise((resolve) => (this.#resolveClosed = resolve));
    writer.writeNow('{"notices":["drain","stop"]}');
    this.#input = takeStdin((line) => this.#onLine(line)).on("end", () => this.close());
  }

  /** Reads no more. The jobs that are left unread run again at no attempt, once the process has exited. */
  close(): void {
    this.#isReading = false;
    this.#input.destroy();
    this.#closeIfIdle();
  }

  #onLine(text: string): void {
    const line = parse(text);
    if (line.job !== undefined) return this.#start(new Run(line, text, this.#writer));
    const run = this.#runs.get(line.seq);
    if (run && line.stop) {
      this.#writer.writeNow(`{"seq":${line.seq},"stopping":true}`);
      run.stop(new Stopped(line.stop));
    } else if (line.notice === "drain") {
      run?.drain();
    }
  }

  #start(run: Run): void {
    const end = (reply: Reply) => {
      run.end(reply);
      this.#runs.delete(run.document.seq);
      this.#closeIfIdle();
    };
    this.#runs.set(run.document.seq, run);
    this.#handle(run).then(end, (error) => end(replyToError(run, error)));
  }

  #closeIfIdle(): void {
    if (!this.#isReading && [...this.#runs.values()].every((run) => run.stopped)) this.#resolveClosed?.();
  }
}

function parse(text: string): Line {
  if (text.startsWith("{")) return JSON.parse(text) as Line;
  throw new Error("this is a handler for `leasehold run`, but its stdin holds no job document");
}

function replyToError(run: Run, error: unknown): Reply {
  try {
    return run.failed(error);
  } catch (mistake) {
    return failure(mistake, "retry");
  }
}

/** Ends the process, even if a pool would keep it alive. A program that listens for SIGTERM gets that, and ends itself. */
export function endProcess(): void {
  if (!process.emit("SIGTERM", "SIGTERM")) process.exit();
}

/** Calls `endProcess` once the program has nothing left to do, or has had a moment for its clean-up. */
export function endProcessSoon(): void {
  const end = (): void => {
    clearTimeout(timer);
    process.off("beforeExit", end);
    endProcess();
  };
  const timer = setTimeout(end, TIME_TO_CLEAN_UP_MS).unref();
  process.on("beforeExit", end);
}
