// A client of the gateway's HTTP API, on plain fetch. Copy it, and add the calls that you need.

import { setTimeout as sleep } from "node:timers/promises";

const TRIES = 20;
const RETRIED_STATUSES = [408, 429, 503];
const TIMEOUT_MS = 40_000; // Above the longest `wait`.

export class SafepointError extends Error {
  code: string;
  details: Record<string, unknown>;
  isFinal: boolean; // Whether the gateway refused the request, as opposed to failing to say how it ended.

  constructor(status: number, error: { code: string; message: string; details: Record<string, unknown> }) {
    super(error.message);
    this.code = error.code;
    this.details = error.details;
    this.isFinal = status < 500 && !RETRIED_STATUSES.includes(status);
  }
}

/** Throw this from an effect when the provider said no. It is recorded, and thrown again on every later call. */
export class EffectRejected extends Error {}

export type Gateway = { url: string; token: string };

export type EffectOptions<Result> = {
  /** After a call whose outcome is unknown: the result, or undefined if the provider never had it. */
  lookUp?: (idempotencyKey: string) => Promise<Result | undefined>;
  /** Call again after an unknown outcome, without a person. Only if the provider honours the key. */
  retry?: boolean;
  /** Given an earlier call's result that no code has seen, says whether this call is still wanted. */
  stillWanted?: (earlierResult: unknown) => boolean | Promise<boolean>;
  /** The turn's. Aborting it stops the wait, while an effect that has started goes on and is recorded. */
  signal?: AbortSignal;
};

// An integer above 2^53 is a bigint here, as a number would round it.
function parse(text: string): any {
  return JSON.parse(text, (_key, value, { source = "" } = {} as { source?: string }) =>
    /^-?\d+$/.test(source) && !Number.isSafeInteger(value) ? BigInt(source) : value,
  );
}

function stringify(body: object): string {
  return JSON.stringify(body, (_key, value) => (typeof value === "bigint" ? (JSON as any).rawJSON(`${value}`) : value));
}

/** Any request may be sent again as it is, so this retries until the gateway gives a real answer. */
async function post(gateway: Gateway, path: string, body: string): Promise<any> {
  const headers = { Authorization: `Bearer ${gateway.token}`, "Content-Type": "application/json" };
  for (let tries = 1; ; tries++) {
    let status: number, answer: any;
    try {
      const signal = AbortSignal.timeout(TIMEOUT_MS);
      const response = await fetch(gateway.url + path, { method: "POST", headers, body, signal });
      [status, answer] = [response.status, parse(await response.text())];
    } catch (error) {
      if (tries === TRIES) throw error;
      await sleep(1000);
      continue;
    }
    if (status === 200) return answer;
    if (!RETRIED_STATUSES.includes(status) || tries === TRIES) throw new SafepointError(status, answer.error);
    await sleep(1000);
  }
}

export class Run<State extends object> {
  state: State;
  resumed: boolean;
  #post: (route: string, body: string) => Promise<any>;
  #lease: string;
  #steps: Set<string>;
  #seq = 0;
  #previous: Promise<unknown> = Promise.resolve();
  #unanswered?: unknown; // The error of a request whose outcome is unknown. Nothing may follow it on this lease.
  #effects = new Map<Promise<unknown>, { tool: string; signal?: AbortSignal }>(); // Those that are running.
  #ended = false;
  #left = false; // The work has ended, so nothing waits for the effects that are still running.

  constructor(gateway: Gateway, path: string, opened: any) {
    this.state = opened.state;
    this.resumed = opened.resumed;
    this.#post = (route, body) => post(gateway, `${path}/${route}`, body);
    this.#lease = opened.lease;
    this.#steps = new Set(opened.steps);
  }

  /** Creates or resumes the run, and holds it while `work` runs. */
  static async hold<State extends object, Result>(
    gateway: Gateway,
    id: string,
    options: { customer?: string; wait?: number },
    work: (run: Run<State>) => Promise<Result>,
  ): Promise<Result> {
    const path = `/v1/runs/${encodeURIComponent(id)}`;
    const opened = await post(gateway, `${path}/open`, stringify(options));
    const run = new Run<State>(gateway, path, opened);
    // A renewal that fails needs no handling: the next call hears if the run is lost.
    const renew = () => run.#post("renew", stringify({ lease: opened.lease })).catch(() => {});
    const renewing = setInterval(renew, (opened.lease_seconds * 1000) / 3);
    const leave = async (saving: object) => {
      run.#left = true;
      await Promise.allSettled(run.#effects.keys());
      await run.call("release", saving).finally(() => clearInterval(renewing));
    };
    let result: Result;
    try {
      result = await work(run);
    } catch (error) {
      await leave({}).catch(() => {}); // Then the lease expires by itself.
      throw error;
    }
    await leave(run.#ended ? {} : run.#progress());
    return result;
  }

  #progress(): object {
    return { state: this.state, steps: [...this.#steps] };
  }

  /** Requests go one at a time, each with the next number, even if the caller does not wait. */
  call(route: string, fields: object = {}): Promise<any> {
    const body = stringify({ lease: this.#lease, seq: ++this.#seq, ...fields });
    const answer = this.#previous.then(async () => {
      if (this.#unanswered) throw this.#unanswered;
      try {
        const reply = await this.#post(route, body);
        this.#ended ||= ["finish", "fail", "release"].includes(route);
        return reply;
      } catch (error) {
        if (!(error instanceof SafepointError && error.isFinal)) this.#unanswered = error;
        throw error;
      }
    });
    this.#previous = answer.catch(() => {});
    return answer;
  }

  /** Ends the run, with its state as it is now. */
  async finish(result: unknown, summary?: string): Promise<void> {
    await this.call("finish", { result, summary, ...this.#progress() });
  }

  /** Done once per run: what `work` does to the state is saved together with the step's name. */
  async step(name: string, work: () => Promise<void>, event = "step_completed"): Promise<void> {
    if (this.#steps.has(name)) return;
    const before = structuredClone(this.state);
    try {
      await work();
    } catch (error) {
      this.state = before;
      throw error;
    }
    this.#steps.add(name);
    await this.call("checkpoint", { event, ...this.#progress() });
  }

  /**
   * Calls `act(...args, idempotencyKey)` unless its result is recorded. If a call's outcome is unknown, a person
   * settles it, unless `options` has `lookUp` or `retry`.
   */
  async effect<Args extends unknown[], Result>(
    name: string,
    act: (...args: [...Args, string]) => Promise<Result>,
    args: [...Args],
    options: EffectOptions<Result> = {},
  ): Promise<Result> {
    // The function's name tells the gateway the same call under a new `name` from a call of another tool.
    if (!act.name) throw new TypeError(`The function of effect ${name} needs a name of its own.`);
    const { signal } = options;
    // The gateway can compare this call with an aborted call of the same tool only once that has been reported.
    for (const [earlier, call] of this.#effects) {
      if (call.tool === act.name && call.signal?.aborted) await earlier.catch(() => {});
    }
    signal?.throwIfAborted();
    const running = this.#perform(name, act.name, (key) => act(...args, key), args, options);
    this.#effects.set(running, { tool: act.name, signal });
    return await new Promise<Result>((resolve, reject) => {
      const abort = () => reject(signal?.reason);
      signal?.addEventListener("abort", abort);
      running.then(resolve, reject).finally(() => {
        signal?.removeEventListener("abort", abort);
        this.#effects.delete(running);
      });
    });
  }

  async #perform<Result>(
    name: string,
    tool: string,
    act: (idempotencyKey: string) => Promise<Result>,
    args: unknown[],
    { lookUp, retry, stillWanted, signal }: EffectOptions<Result>,
  ): Promise<Result> {
    const asked = { name, function: tool, args, in_doubt: lookUp ? "look_up" : retry ? "retry" : "review" };
    const report = (outcome: string, value?: unknown) =>
      this.call("effects/result", { name, outcome, value, unseen: this.#left || Boolean(signal?.aborted) });
    while (true) {
      let intent, value;
      try {
        intent = await this.call("effects/intent", asked);
      } catch (error) {
        const isUnseen = error instanceof SafepointError && error.code === "effect_unseen";
        if (isUnseen && (await stillWanted?.(error.details.result))) continue;
        throw error;
      }
      if (intent.status === "applied") return intent.value;
      if (intent.status === "rejected") throw new EffectRejected(intent.value);
      try {
        value = await (intent.status === "start" ? act : lookUp!)(intent.idempotency_key);
      } catch (error) {
        await (error instanceof EffectRejected ? report("rejected", error.message) : report("in_doubt", `${error}`));
        throw error;
      }
      if (intent.status === "look_up" && value === undefined) {
        await report("not_applied");
      } else {
        await report("applied", value);
        return value as Result;
      }
    }
  }
}
