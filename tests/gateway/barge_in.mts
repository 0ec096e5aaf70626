// Turns that are cut off during a payment, on the example client. Prints what the code heard and what the bank paid.

import { Run } from "../../examples/typescript/safepoint.ts";

const gateway = { url: process.env.SAFEPOINT_URL!, token: process.env.SAFEPOINT_TOKEN! };
const heard: unknown[] = [];
const paid: number[] = [];
let turn = new AbortController();
let calls = 0;

async function pay(amount: number): Promise<string> {
  paid.push(amount);
  turn.abort();
  if (amount === 0) throw new Error("The bank did not answer.");
  return `receipt-${paid.length}`;
}

await Run.hold(gateway, process.argv[2], {}, async (run: Run<{ left?: boolean }>) => {
  async function ask(amount: number, options = {}) {
    const failure = (error: any) => (typeof error.code === "string" ? error.code : error.name);
    heard.push(await run.effect(`call-${++calls}`, pay, [amount], options).catch(failure));
  }

  await ask(39, { signal: turn.signal });
  await ask(39);
  turn = new AbortController();
  await ask(5, { signal: turn.signal });
  await ask(7, { stillWanted: (earlier: unknown) => heard.push(earlier) });
  await ask(0);
  await ask(0);
  run.state.left = true;
});
console.log(JSON.stringify({ heard, paid }));
